"""What `help()` shows for each public name."""

import dataclasses
import doctest
import functools
import inspect
import re

import pytest

import tl_jacobian as tj
from tests.support import models
from tl_jacobian.core.display import Shown

pytestmark = pytest.mark.any_host

EXPORTS = {name: getattr(tj, name) for name in tj.__all__ if name != "worlds"}
EXPORTS |= {f"worlds.{name}": getattr(tj.worlds, name) for name in tj.worlds.__all__}
CLASSES = {name: value for name, value in EXPORTS.items() if inspect.isclass(value)}
# Each of these runs the model or a solver for as long as its input asks.
ANALYSES = """ablate_channel attribute_rank compare_stacks convergence_curve cumulative_jacobian factor_subspaces
fit_jacobian_lens fit_linear_generator fit_linear_generators fit_probe follow layer_jacobians layer_maps logit_matrix
probe_factors prompt_jacobians residual_communities sample_from_model schur_surgery smallest_edit steering_response
train_on_world channel_overlap decode_channel""".split()  # noqa: SIM905
MAIN_CALLS = [*ANALYSES, "ablate", "clamp", "merge", "record_jacobians", "steer"]


def callables():
    """Every exported function, and every public method and property of an exported class, each once."""
    found = {value: name for name, value in EXPORTS.items() if inspect.isfunction(value)}
    for kind in CLASSES.values():
        for owner in (base for base in kind.__mro__ if base.__module__.startswith("tl_jacobian")):
            for name, member in vars(owner).items():
                if isinstance(member, property | functools.cached_property):
                    member = getattr(member, "fget", None) or member.func
                member = getattr(member, "__func__", member)
                if inspect.isfunction(member) and not name.startswith("_"):
                    found.setdefault(member, f"{owner.__name__}.{name}")
    return {f"{function.__module__.removeprefix('tl_jacobian.')}:{name}": function for function, name in found.items()}


CALLS = callables()


def explains(text, name):
    return re.search(rf"`{name}\b[^`]*`|^\s*(\w+, )*\**{name}(, \w+)*:", text.split("Example:")[0], re.M) is not None


@pytest.mark.parametrize("name", CALLS)
def test_help_explains_each_argument_and_the_signature_hides_nothing(name):
    text, signature = inspect.getdoc(CALLS[name]), inspect.signature(CALLS[name])
    assert text
    arguments = [p for p in signature.parameters.values() if p.name not in ("self", "cls")]
    assert [p.name for p in arguments if not explains(text, p.name)] == []
    assert not re.match(r"Any\b", str(signature.return_annotation))
    if not name.endswith("with_options"):  # Only matplotlib's own keywords are passed through.
        assert [p.name for p in arguments if p.kind is p.VAR_KEYWORD and p.name != "style"] == []
    if re.search(r"\.plot(_\w+)?$", name) and "ax" in signature.parameters:
        assert {"label", "style"} <= signature.parameters.keys()


@pytest.mark.parametrize("name", [name for name, kind in CLASSES.items() if dataclasses.is_dataclass(kind)])
def test_help_explains_each_field(name):
    kind = CLASSES[name]
    fields = [f.name for f in dataclasses.fields(kind) if f.name not in ("provenance", "table") and f.name[0] != "_"]
    assert [field for field in fields if not explains(inspect.getdoc(kind), field)] == []


def test_every_type_that_a_call_returns_is_exported():
    ours = {kind.__name__ for kind in subclasses(Shown)}
    returned = {word for call in CALLS.values() for word in re.findall(r"\w+", call.__annotations__.get("return", ""))}
    assert sorted((ours & returned) - {kind.__name__ for kind in CLASSES.values()}) == []


def subclasses(kind):
    return [found for child in kind.__subclasses__() for found in [child, *subclasses(child)]]


@pytest.mark.parametrize("name", ANALYSES)
def test_every_analysis_takes_progress(name):
    assert "progress" in inspect.signature(EXPORTS[name]).parameters


@pytest.mark.parametrize("name", MAIN_CALLS)
def test_the_main_calls_have_an_example(name):
    assert ">>>" in EXPORTS[name].__doc__


@pytest.mark.pretrained
@pytest.mark.parametrize("name", [name for name, call in CALLS.items() if ">>>" in (call.__doc__ or "")])
def test_the_example_runs(name, tmp_path, monkeypatch):
    """An example may assume `tj`, a `model` with GPT-2's tokenizer and at least four blocks, and 32 `prompts`."""
    monkeypatch.chdir(tmp_path)
    names = {"tj": tj, "model": models.narrow_gpt2(), "prompts": [text[:60] for text in tj.sample_passages()[:32]]}
    for example in doctest.DocTestParser().get_examples(CALLS[name].__doc__):
        exec(compile(example.source, name, "exec"), names)
