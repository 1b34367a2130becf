"""Write api.md from the public names' signatures and docstrings: python docs/make_api.py"""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from types import ModuleType

import annotationlib

import rpl_jax

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

`python docs/make_api.py` generates this page from the docstrings of the public names.

The classes are immutable. `value.replace(field=new)` returns a modified copy of a table, clips, a
split, a recipe, a job or a model. The type `Source` stands for any [input](inputs.md), and a method
that takes one also takes the options of [`as_table`](#as_table). `Float[Array, "batch width"]` is
jaxtyping's notation for an array's dtype and axes.
"""
MAX_SIGNATURE_WIDTH = 100
LIST_SECTIONS = ("Args", "Attributes", "Raises")
TEXT_SECTIONS = ("Returns", "Yields")
MODULE_PATH = re.compile(r"\b(?:[a-z_]\w*\.)+(?=[A-Za-z])")


def render_page() -> str:
    """Return the whole reference as Markdown."""
    blocks = [INTRODUCTION, "## rpl_jax\n"]
    modules = {}
    for name in sorted(rpl_jax.__all__, key=str.lower):
        value = getattr(rpl_jax, name)
        if isinstance(value, ModuleType):
            modules[name] = value
        else:
            blocks.extend(render_object(name, value))
    for module_name, module in modules.items():
        blocks += [f"## rpl_jax.{module_name}\n", render_docstring(module.__doc__)]
        for name in list_public_names(module):
            blocks.extend(render_object(name, getattr(module, name)))
    return "\n".join(blocks)


def list_public_names(module: ModuleType) -> list[str]:
    """Return the `__all__` of `module`, or else the public names that it defines."""
    if hasattr(module, "__all__"):
        return module.__all__
    return [
        name
        for name, value in vars(module).items()
        if inspect.getmodule(value) is module and not name.startswith("_")
    ]


def render_object(name: str, value: object) -> Iterator[str]:
    """Yield the Markdown blocks that document `value` under `name`."""
    yield f"### {name}\n"
    if inspect.isfunction(value):
        yield render_signature(name, value)
        yield render_docstring(value.__doc__)
    elif inspect.isclass(value):
        yield from render_class(name, value)
    elif isinstance(value, str | tuple):
        yield f"`{value!r}`\n"
    else:
        yield "A type alias, for annotations.\n"


def render_class(name: str, cls: type) -> Iterator[str]:
    """Yield the constructor, docstring, properties and methods of `cls`."""
    if not issubclass(cls, Exception | rpl_jax.Command):
        yield render_signature(name, cls)
    yield render_docstring(cls.__doc__)
    properties = []
    methods = []
    for member_name, member in vars(cls).items():
        if member_name.startswith("_") and member_name != "__call__":
            continue
        if isinstance(member, property | cached_property):
            if member.__doc__:
                properties.append(render_property(member_name, member))
        elif inspect.isroutine(member) and (member.__doc__ or is_abstract(member)):
            methods.extend(render_method(name, member_name, getattr(cls, member_name)))
    if properties:
        yield "**Properties**\n\n" + "".join(properties)
    yield from methods


def render_property(name: str, member: property | cached_property) -> str:
    """Return a list item with the name, type and description of the property `member`."""
    getter = member.fget if isinstance(member, property) else member.func
    annotation = format_annotation(read_annotations(getter).get("return", "object"))
    description = " ".join(member.__doc__.partition(">>>")[0].split())
    return f"- `{name}: {annotation}`: {description}\n"


def render_method(class_name: str, name: str, method: Callable) -> Iterator[str]:
    """Yield the heading, signature and docstring of `method`."""
    yield f"#### `{class_name}.{name}`\n"
    yield render_signature(name, method)
    if is_abstract(method):
        yield "*Subclasses must implement this method.*\n"
    if method.__doc__:
        yield render_docstring(method.__doc__)


def is_abstract(method: Callable) -> bool:
    """Return whether `method` is an `abstractmethod`, or ends by raising `NotImplementedError`."""
    if getattr(method, "__isabstractmethod__", False):
        return True
    last_line = inspect.getsource(method).splitlines()[-1]
    return last_line.strip().startswith("raise NotImplementedError")


def read_annotations(value: Callable) -> dict[str, str]:
    """Return the annotations of a function, or of a class's constructor, as they are written."""
    if not inspect.isclass(value):
        return annotationlib.get_annotations(value, format=annotationlib.Format.STRING)
    constructor = value.__init__
    # The constructor that a dataclass generates has no source file.
    if inspect.isfunction(constructor) and Path(constructor.__code__.co_filename).is_file():
        return read_annotations(constructor)
    annotations = {}
    for base in reversed(value.__mro__):
        annotations |= read_field_annotations(base)
    return annotations


def read_field_annotations(cls: type) -> dict[str, str]:
    """Return the annotations in the body of `cls`, from its source if it is one of ours."""
    if not cls.__module__.startswith("rpl_jax."):
        return {}
    # A NamedTuple keeps only evaluated annotations, in which the aliases are expanded.
    definition = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]
    fields = [node for node in definition.body if isinstance(node, ast.AnnAssign)]
    return {field.target.id: ast.unparse(field.annotation) for field in fields}


def format_annotation(annotation: str) -> str:
    """Return `annotation` without module paths, or quotes around a forward reference."""
    if annotation[0] == annotation[-1] == "'":
        annotation = annotation[1:-1]
    annotation = re.sub(r"' ?([^']*)'", r'"\1"', annotation)
    return MODULE_PATH.sub("", annotation)


def format_default(default: object) -> str:
    """Return the `repr` of `default`, abbreviated to its class for a recipe's component."""
    return f"{type(default).__name__}()" if hasattr(default, "registry") else repr(default)


def render_signature(name: str, value: Callable) -> str:
    """Return a code block with the typed signature of the function or class `value`."""
    annotations = read_annotations(value)
    signature = inspect.signature(value, annotation_format=annotationlib.Format.STRING)
    parameters = []
    for parameter in signature.parameters.values():
        if parameter.name == "self" or parameter.name.startswith("_"):
            continue
        has_star = any(text.startswith("*") for text in parameters)
        if parameter.kind is parameter.KEYWORD_ONLY and not has_star:
            parameters.append("*")
        text = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        if parameter.name in annotations:
            text += f": {format_annotation(annotations[parameter.name])}"
        if parameter.default is not parameter.empty:
            text += f" = {format_default(parameter.default)}"
        parameters.append(text)
    return_suffix = ""
    if "return" in annotations and not inspect.isclass(value):
        return_suffix = f" -> {format_annotation(annotations['return'])}"
    code = f"{name}({', '.join(parameters)}){return_suffix}"
    if len(code) > MAX_SIGNATURE_WIDTH:
        parameter_lines = "".join(f"    {text},\n" for text in parameters)
        code = f"{name}(\n{parameter_lines}){return_suffix}"
    return f"```text\n{code}\n```\n"


def render_docstring(docstring: str) -> str:
    """Return a Google-style `docstring` as Markdown."""
    paragraphs = inspect.cleandoc(docstring).split("\n\n")
    return "\n\n".join(map(render_paragraph, paragraphs)) + "\n"


def render_paragraph(paragraph: str) -> str:
    """Return a section or a doctest as Markdown, and any other `paragraph` unchanged."""
    if paragraph.startswith(">>>"):
        return f"```pycon\n{paragraph}\n```"
    first_line, _, body = paragraph.partition("\n")
    title = first_line.removesuffix(":")
    if title in TEXT_SECTIONS:
        return f"**{title}** {' '.join(body.split())}"
    if title in LIST_SECTIONS:
        # An item is indented by 4 spaces, and its continuation lines by more.
        items = re.sub(r"\n {5,}", " ", body).splitlines()
        return f"**{title}**\n\n" + "\n".join(map(render_list_item, items))
    return paragraph


def render_list_item(line: str) -> str:
    """Return the `name: description` in `line` as a Markdown list item."""
    name, _, description = line.strip().partition(":")
    return f"- `{name}`:{description}"


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")
