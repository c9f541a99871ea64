"""Imports point down the package order, including imports by string."""

import ast
import re
from importlib.util import resolve_name

import pytest
from support import ROOT

from nbrf_jax.config import registry

PACKAGE = ROOT / "nbrf_jax"
# A module may import from its own layer and from later ones.
LAYERS = [
    ("cli",),
    ("serving", "estimator"),
    ("workflows",),
    ("benchmarks",),
    ("reporting",),
    ("evaluation",),
    ("training",),
    ("model",),
    ("heads", "noise", "backbones"),
    ("encoders",),
    ("config",),
    ("data",),
    ("batching", "csv_output", "device", "files", "text_tables"),
    ("errors", "__version__"),
]
LAYER_INDICES = {name: index for index, names in enumerate(LAYERS) for name in names}
IMPORT_PATH = re.compile(r"nbrf_jax(\.\w+)+(:[\w.]+)?\.?")


def list_registry_targets(reference):
    """Return the import paths that the AST argument of `import_reference` can evaluate to."""
    if isinstance(reference, ast.Name):
        return [getattr(registry, reference.id, None)]
    specs = [*registry.BACKBONES.values(), *registry.SCORERS.values()]
    # Scorers and solvers both have a `fit` field.
    if "solver" in ast.unparse(reference):
        specs = [variant.solver for variant in registry.VARIANTS.values()]
    return [getattr(spec, reference.attr, None) for spec in specs]


def list_imports(source, package):
    """Yield the modules that `source` imports by statement, by string or through the registry."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(names=aliases):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in aliases)
            case ast.Constant(value=str(text)) if IMPORT_PATH.fullmatch(text):
                yield text
            case ast.Call(func=ast.Name(id="import_reference"), args=[reference]):
                yield from (x for x in list_registry_targets(reference) if isinstance(x, str))


def find_upward_imports(source, package, layer):
    modules = (x for x in list_imports(source, package) if x.startswith("nbrf_jax."))
    return [x for x in modules if LAYER_INDICES[re.split("[.:]", x)[1]] < LAYER_INDICES[layer]]


@pytest.mark.parametrize(
    "source",
    [
        "import nbrf_jax.training.fit",
        "from ..training import fit",
        'import_module("nbrf_jax.training.fit")',
        'import_module(f"nbrf_jax.training.{name}")',
        'TRAINER = "nbrf_jax.training.fit:fit"',
        "import_reference(variant.solver.fit)",
    ],
)
def test_find_upward_imports_detects_each_import_form(source):
    assert find_upward_imports(source, "nbrf_jax.model", "model")
    assert not find_upward_imports(source, "nbrf_jax.training", "training")


def test_imports_point_down():
    # The registry only names components. Its entries count as imports where they are resolved.
    exempt = {PACKAGE / name for name in ("__init__.py", "__main__.py", "config/registry.py")}
    violations = {}
    for path in sorted(set(PACKAGE.rglob("*.py")) - exempt):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        package = ".".join(path.relative_to(ROOT).parent.parts)
        if modules := find_upward_imports(path.read_text("utf-8"), package, layer):
            violations[str(path)] = modules
    assert not violations
