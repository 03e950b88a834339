"""The host's JacobianLens, which TransformerLens has from 3.9."""

from __future__ import annotations

import importlib
from typing import Any

from tl_jacobian.host.versions import host_version


def jacobian_lens_class() -> Any:
    try:
        return importlib.import_module("transformer_lens.tools.analysis").JacobianLens
    except (ImportError, AttributeError) as error:
        raise ValueError(f"TransformerLens {host_version()} has no JacobianLens. It needs 3.9 or later.") from error
