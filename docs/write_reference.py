"""Write `reference.md` from the docstrings of the public names. `make reference` runs this."""

import ast
import importlib
import inspect
from pathlib import Path

import griffe

HERE = Path(__file__).parent
MODULES = ("perdure", "perdure.testing", "perdure.temporal")
PACKAGE = griffe.load("perdure", search_paths=[HERE.parent / "src"], allow_inspection=False)
OPENING = """# Reference

Every public name, from its docstring. `make reference` writes this page.
The [README](../README.md#manual) lists the guides.
"""


def page():
    parts = [OPENING]
    for module in MODULES:
        names = sorted(importlib.import_module(module).__all__, key=str.casefold)
        links = ", ".join(f"[`{name}`](#{name.lower()}{'-1' * is_second(name, names)})" for name in names)
        parts.append(f"## `{module}`\n\n{links}\n")
        parts += [entry(name, find(module, name)) for name in names]
    return "\n".join(parts)


def is_second(name, names):
    """`Guardrail` and `guardrail` would share an anchor, so Markdown numbers the later one."""
    return name.lower() in map(str.lower, names[: names.index(name)])


def find(module, name):
    """What a public name refers to, through aliases such as `agent_tool = AgentTool`."""
    value = getattr(importlib.import_module(module), name)
    if not hasattr(value, "__name__") or value.__module__ == "typing":  # A type alias.
        return PACKAGE[name].final_target
    return PACKAGE[f"{value.__module__.removeprefix('perdure.')}.{value.__qualname__}"]


def entry(name, found):
    lines = [f"### `{name}`", ""]
    if found.is_attribute:
        lines += ["```text", f"{name} = {plain(found.value)}", "```", ""]
    constructor = found.members.get("__init__") if found.is_class else found.is_function and found
    if constructor and constructor.lineno and not isinstance(constructor, griffe.Alias):
        lines += ["```text", signature(name, constructor), "```", ""]
    if found.is_class and (bases := [base.name for base in found.mro() if base.name.endswith("Error")]):
        lines += [f"A kind of `{bases[0]}`.", ""]
    lines += [prose(found), ""]
    if found.is_class and (rows := list(filter(None, map(member, members_of(found))))):
        lines += ["| Member | Meaning |", "|---|---|", *rows, ""]
    return "\n".join(lines)


def members_of(owner):
    """Public members in the order written, those of Perdure's base classes first."""
    found = {}
    for each in reversed([owner, *owner.mro()]):
        if each.name not in ("Frozen", "Function", "Tool"):
            found |= {name: value for name, value in each.members.items() if not name.startswith("_")}
    return found.values()


def member(found):
    is_async = "async" in found.labels
    if found.is_attribute and str(found.value).startswith("blocking("):  # A blocking twin of an async method.
        owner, _, name = str(found.value).removeprefix("blocking(").rstrip(")").partition(".")
        found = find("perdure", owner).members[name]
    if found.is_function:
        shown = "async " * is_async + signature(found.name, found, one_line=True)
    elif found.is_attribute and (found.docstring or "class-attribute" in found.labels or found.annotation):
        shown = f"{found.name}: {plain(found.annotation)}" if found.annotation else found.name
        if found.annotation and found.value and not str(found.value).startswith(("field(", "Field(")):
            shown += f" = {found.value}"
    else:
        return None
    cells = (f"`{shown}`", " ".join(prose(found).split()))
    return "| {} | {} |".format(*(cell.replace("|", r"\|") for cell in cells))


def signature(name, function, one_line=False):
    parts, is_keyword = [], False
    for parameter in function.parameters:
        kind = parameter.kind.name
        if parameter.name == "self":
            continue
        if kind == "keyword_only" and not is_keyword:
            parts.append("*")
        is_keyword |= kind in ("keyword_only", "var_positional")
        stars = {"var_positional": "*", "var_keyword": "**"}.get(kind, "")
        hint = "" if one_line or not parameter.annotation else f": {plain(parameter.annotation)}"
        default = f"{' = ' if hint else '='}{parameter.default}" if parameter.default and not stars else ""
        parts.append(f"{stars}{parameter.name}{hint}{default}")
    returns = f" -> {plain(function.returns)}" if function.returns and function.name != "__init__" else ""
    line = f"{name}({', '.join(parts)}){returns}"
    if one_line or len(line) <= 100:
        return line
    return "\n".join([f"{name}(", *(f"    {part}," for part in parts), f"){returns}"])


def plain(annotation):
    text = str(annotation)
    return ast.literal_eval(text) if text[0] in "'\"" else text


def prose(found):
    """The docstring, with its `Args` as a list."""
    text, _, arguments = inspect.cleandoc(found.docstring.value if found.docstring else "").partition(
        "Args:\n"
    )
    listed = (
        line.strip() if line.startswith(" " * 8) else "\n- `{}`:{}".format(*line.strip().split(":", 1))
        for line in arguments.splitlines()
        if line.strip()
    )
    return (text + " ".join(listed).replace(" \n", "\n").lstrip()).strip()


if __name__ == "__main__":
    (HERE / "reference.md").write_text(page())
