"""Builds the manual, and the API reference from the docstrings of every public module."""

import dataclasses
import importlib.metadata
import inspect
import pkgutil
import re
import typing

from docutils import nodes
from sphinx.util import logging
from sphinx.util.nodes import make_refnode

import moonlink
from moonlink._common.package import DEFINED_IN

logger = logging.getLogger(__name__)

project = "moonlink"
release = importlib.metadata.version("moonlink")

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
default_role = "py:obj"
add_module_names = False
toc_object_entries_show_parents = "hide"
python_use_unqualified_type_names = True
maximum_signature_line_length = 90
html_show_copyright = False
html_theme_options = {"page_width": "1200px", "sidebar_width": "240px"}

autodoc_member_order = "groupwise"
autodoc_default_options = {
    "members": True,
    "undoc-members": True,
    "show-inheritance": True,
    # Members are inherited from every base but these.
    "inherited-members": "object, BaseException, OSError, Enum, MoonlinkError, JetStreamError",
}

MODULES = [moonlink] + [
    importlib.import_module(module.name)
    for module in pkgutil.walk_packages(moonlink.__path__, "moonlink.")
    if "._" not in module.name
]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
}
# autodoc finds the docstrings of attributes in the source of the module that a class names.
for definition, module_name in DEFINED_IN.items():
    definition.__module__ = module_name

BUILT_BY_USERS = {
    "Decoder",
    "Credentials",
    "Headers",
    "JetStream",
    "Service",
    "ServiceDirectory",
    "ServiceError",
    "Reject",
    "Worker",
}


# In reference/*.md, this stands for the names that it lists, or with none for the module's summary.
API_MARKER = re.compile(r"<!-- api (?P<module>[\w.]+)(?::(?P<names>[\w\s]+))?\s-->")

# An inline code span that is a name or a call, such as `await nc.flush()`.
CODE_NAME = re.compile(
    r"(?:await |async with |with |raise |@)?(?P<name>[\w.]+)(?P<call>\(.*\))?(?: as \w+)?:?", re.S
)
# What the manual's variables stand for.
VARIABLES = {
    "client": "Client",
    "cluster": "NatsCluster",
    "consumer": "Consumer",
    "error": "MoonlinkError",
    "js": "JetStream",
    "kv": "KeyValue",
    "nc": "nats.Client",
    "service": "Service",
    "store": "ObjectStore",
    "sub": "Subscription",
    "subscription": "Subscription",
    "ticket": "Ticket",
    "transaction": "Transaction",
    "worker": "Worker",
}


def directive(module, name):
    value = PUBLIC[f"{module}.{name}"]
    if typing.get_origin(value) is not None:
        alias = re.sub(r"([a-z_]+\.)+", "", repr(value))
        return f".. py:type:: {name}\n   :canonical: {alias}"
    if isinstance(value, bytes):
        return f".. py:data:: {name}\n   :value: {value!r}"
    if isinstance(value, bool):  # autodoc would show the docstring of bool.
        return f".. py:data:: {name}\n   :type: bool"
    if inspect.isclass(value):
        return f".. auto{'exception' if issubclass(value, Exception) else 'class'}:: {name}"
    return f".. autofunction:: {name}"


def expand(marker):
    module, names = marker["module"], marker["names"]
    if names is None:
        lines = [f".. automodule:: {module}\n   :no-members:\n   :no-inherited-members:"]
    else:
        lines = [f".. currentmodule:: {module}", *(directive(module, n) for n in names.split())]
    return "```{eval-rst}\n" + "\n\n".join(lines) + "\n```"


def expand_markers(app, page, source):
    source[0] = API_MARKER.sub(expand, source[0])


def find_name(code, page, objects):
    """Return the one entry of the reference that a code span means, if there is one."""
    if not (match := CODE_NAME.fullmatch(code)):
        return None
    name = match["name"]
    first, dot, rest = name.partition(".")
    if dot:
        name = f"{VARIABLES.get(first, first)}.{rest}"
    elif name.islower() and not ("_" in name or match["call"]):
        return None  # A plain word is more often an option or a command than a method.
    found = [
        full
        for full, entry in objects.items()
        if f".{full}".endswith(f".{name}")
        and not entry.aliased
        and (".wire" in full) == ("wire" in name.split("."))
        and (dot or not name.islower() or entry.objtype in ("function", "method"))
    ]
    if len(found) > 1:  # Both protocols may have the name.
        other = ".nats." if "stomp" in page else ".stomp."
        found = [full for full in found if other not in full]
    return objects[found[0]] if len(found) == 1 else None


def may_link(literal, page):
    if isinstance(literal.parent, nodes.reference | nodes.title):
        return False
    # The tables of that page have moonlink's names in the last column, and others' before it.
    cell = literal.parent.parent
    return page != "migrating" or not isinstance(cell, nodes.entry) or cell is cell.parent[-1]


def link_names(app, document, page):
    """Link each public name in the guides, so that their Markdown needs no links for that."""
    if page.startswith("reference/"):
        return
    objects = app.env.get_domain("py").objects
    for literal in list(document.findall(nodes.literal)):
        if may_link(literal, page) and (entry := find_name(literal.astext(), page, objects)):
            link = make_refnode(app.builder, page, entry.docname, entry.node_id, literal.deepcopy())
            literal.parent.replace(literal, link)


def is_generator(function):
    return inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(function)


def inherit_annotations(app):
    """Without this, autodoc shows an inherited slot with no type."""
    for cls in filter(inspect.isclass, PUBLIC.values()):
        for base in cls.__mro__[1:]:
            if base.__module__.startswith("moonlink."):
                cls.__annotations__ = inspect.get_annotations(base) | inspect.get_annotations(cls)


def tidy_signature(app, what, name, thing, options, arguments, result):
    if typing.is_typeddict(thing):
        return None
    if inspect.isclass(thing):
        if not (dataclasses.is_dataclass(thing) or thing.__name__ in BUILT_BY_USERS):
            return "", None
    elif result and is_generator(getattr(thing, "__wrapped__", None)):
        # The annotation is the generator's, and the caller gets what the decorator makes of it.
        result = re.sub(r"[~\w.]*?(Async)?Iterator", r"Abstract\1ContextManager", result, count=1)
    arguments = arguments and re.sub(r"<(function .*?|factory)>", "...", arguments)
    return tuple(text and name_private_types(text, name) for text in (arguments, result))


def name_private_types(text, member):
    """Replace type variables with what a user would call them."""
    messages = {"nats": "~moonlink.nats.Msg", "stomp": "~moonlink.stomp.Message"}
    text = re.sub(r"[~\w.]*\bMessageT\b", messages.get(member.split(".")[1], "MessageT"), text)
    text = re.sub(r"[~\w.]*\bSendOptions\b", "~moonlink.stomp.SendOptions", text)
    text = re.sub(r"\[[~\w.]*\b_Parameters\]", "P", text)
    return re.sub(r"[~\w.]*\b_(\w*T)\b", r"\1", text)


def public_bases(cls):
    for base in cls.__bases__:
        if base.__module__.startswith("moonlink.") and base not in PUBLIC.values():
            yield from public_bases(base)
        elif base.__name__ not in ("object", "ABC", "Generic"):
            yield base


def hide_private_bases(app, name, cls, options, bases):
    bases[:] = list(dict.fromkeys(public_bases(cls))) or [object]


def find_in_other_modules(app, environment, node, text):
    """Link a bare name to the shared vocabulary, and refuse a private type."""
    target, python = node["reftarget"], environment.get_domain("py")
    if node.get("refdomain") != "py":
        return None
    for module in ("moonlink", "moonlink.nats"):
        if (name := f"{module}.{target}") in python.objects:
            return python.resolve_xref(
                environment, node["refdoc"], app.builder, "obj", name, node, text
            )
    if variable := re.search(r"\._?(\w*T)$", target):  # Overloads bypass tidy_signature.
        return nodes.Text(variable[1])
    if target.startswith("moonlink.") and "._" in target:
        logger.warning("%s is private", target, location=node)
    return None


def drop_empty_bases(app, document):
    for paragraph in list(document.findall(nodes.paragraph)):
        if paragraph.astext() == "Bases: object":
            paragraph.parent.remove(paragraph)


def require_every_export(app, environment):
    for name in PUBLIC.keys() - environment.get_domain("py").objects.keys():
        logger.warning("%s is missing from the reference", name)


def setup(app):
    app.connect("builder-inited", inherit_annotations)
    app.connect("doctree-read", drop_empty_bases)
    app.connect("env-check-consistency", require_every_export)
    app.connect("source-read", expand_markers)
    app.connect("doctree-resolved", link_names)
    app.connect("autodoc-process-signature", tidy_signature)
    app.connect("autodoc-process-bases", hide_private_bases)
    app.connect("missing-reference", find_in_other_modules)
