"""Writes api.md: the names that the manual shows, with their signatures from the source."""

import ast
import importlib
import inspect
import re
import textwrap
from pathlib import Path

import flad

DOCS = Path(__file__).parent
#: The public names besides `flad`'s own, and the classes that its functions return.
MODULES = {
    "flad": flad.__all__,
    "flad.analysis": [
        *("Objective", "hessian_trace", "loss_landscape", "noise_trace", "sharpness"),
        *("spectral_density", "top_eigenpairs"),
    ],
    "flad.optimizers": ["NoSecondDerivative", "RuleOptimizer", "refresh_statistics"],
    "flad.models.core.pretrained": ["PretrainedLearner"],
    "flad.convs.vit": ["TokenViT"],
    "flad.runner.load": ["TrainedRun"],
    "flad.runner.report": ["Report"],
}
OPENING = """# API reference

`make reference` generates this page from the source. It has each name that the manual shows, under
the module that you import it from. A class lists the members that it adds to its parent's.
[Extending](extending.md) explains how they fit together."""


def documented_words():
    pages = [DOCS.parent / "README.md", *DOCS.glob("*.md"), *DOCS.glob("examples/*.py")]
    texts = [page.read_text("utf-8") for page in pages if page.name != "api.md"]
    code = re.findall(r"```.*?```|`[^`]*`", "\n".join(texts), re.DOTALL)
    return set(re.findall(r"\w+", " ".join(code)))


def definition(name, part):
    """Return the statement that defines a class or a function, or that assigns to the name."""
    if inspect.ismethod(part):  # A registry's `register`
        part = part.__func__
    if inspect.isclass(part) or inspect.isfunction(part):
        node = ast.parse(textwrap.dedent(inspect.getsource(part))).body[0]
        node.name = name
        return node
    options = importlib.import_module("flad.models.core.options")
    statements = ast.parse(inspect.getsource(options)).body
    return next(each for each in statements if ast.unparse(each).startswith(f"{name} ="))


def outline(node, words):
    """Return the lines of a definition, without bodies and undocumented members."""
    if isinstance(node, ast.AnnAssign):
        if isinstance(node.value, ast.Call):  # A Field's first argument is its default.
            node.value = [*node.value.args, ast.Constant(...)][0]
        return [ast.unparse(node)]
    if isinstance(node, ast.Assign):
        return [ast.unparse(node)]
    summary = " ".join((ast.get_docstring(node) or "").partition("\n\n")[0].split())
    comment = [f"# {line}" for line in textwrap.wrap(summary, 92)]
    if isinstance(node, ast.ClassDef):
        parents = ", ".join(map(ast.unparse, node.bases))
        members = [each for each in node.body if member_name(each) in {*words, "__init__"}]
        inner = [f"    {line}" for each in members for line in outline(each, words)]
        return [*comment, f"class {node.name}({parents}):".replace("()", ""), *inner]
    arguments = re.sub(r"^(self|cls)(, )?", "", ast.unparse(node.args))
    is_property = "property" in " ".join(map(ast.unparse, node.decorator_list))
    returns = ast.unparse(node.returns)
    line = f"{node.name}: {returns}" if is_property else f"{node.name}({arguments}) -> {returns}"
    return [*comment, *textwrap.wrap(line, 96, subsequent_indent="    ")]


def member_name(node):
    target = getattr(node, "target", None) or getattr(node, "targets", [None])[0]
    return getattr(node, "name", getattr(target, "id", None))


def page():
    words, sections = documented_words(), [OPENING]
    for module, names in MODULES.items():
        parts = {name: getattr(importlib.import_module(module), name) for name in names}
        entries = ("\n".join(outline(definition(*part), words)) for part in parts.items())
        sections += [f"## `{module}`", "```text\n" + "\n\n".join(entries) + "\n```"]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    (DOCS / "api.md").write_text(page(), "utf-8")
