"""Results for people who will not run Python: a page for a browser, and a table for a spreadsheet."""
