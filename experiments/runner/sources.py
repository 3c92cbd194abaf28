"""The code behind a method, as text: to notice when it changes, and to take it to the workers."""

import ast
import hashlib
import importlib.util
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

from dualjax.base.errors import InputError

# Our modules that decide what a method learns. The others read, pack, serve and store.
LEARNING = (
    "dualjax.losses", "dualjax.auto", "dualjax.bayes", "dualjax.fitting", "dualjax.solve",
    "dualjax.models", "dualjax.ope.estimators", "experiments.studies",
)  # fmt: skip
OUR_PACKAGES = ("dualjax", "experiments")


class Source(NamedTuple):
    path: str
    text: bytes
    is_package: bool
    is_own: bool  # the user's, and not part of dualjax or of an installed library


Sources: TypeAlias = Mapping[str, Source]  # by module name


def module_of(reference: str) -> str:
    """Of `module:name`, which is checked. `mine.py:name` means the same as `mine:name`."""
    module, _, name = reference.partition(":")
    module = module.removesuffix(".py").replace("/", ".")
    if not all(part.isidentifier() for part in [*module.split("."), *name.split(".")]):
        raise InputError(f"{reference}: write your own code as module:name, such as mine:focal")
    return module


def collect(module: str) -> dict[str, Source]:
    """The module, and all that it imports of the user's own files and of our learning code."""
    importlib.invalidate_caches()  # the file may have been written a moment ago
    if module.partition(".")[0] in sys.stdlib_module_names:
        raise InputError(f"{module} is the name of one of Python's own modules; rename the file")
    if (first := _find(module)) is None:
        raise InputError(f"there is no {module.replace('.', os.sep)}.py in {Path.cwd()}")
    found, waiting = {}, [(module, first)]
    while waiting:
        name, source = waiting.pop()
        if name not in found:
            found[name] = source
            parent = [name.rpartition(".")[0]] if source.is_own and "." in name else []
            for other in {*_imports(name, source), *parent} - set(found):
                if (more := _find(other)) and (more.is_own or other.startswith(LEARNING)):
                    waiting.append((other, more))
    return found


def digest(sources: Sources) -> str:
    """Changes with the code, but not with its comments, docstrings, layout or folder."""
    text = "\0".join(f"{name}\0{_bare(source)}" for name, source in sorted(sources.items()))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@contextmanager
def importable(sources: Sources) -> Iterator[None]:
    """Imports the user's modules from this text, whatever has become of their files.

    An error in their code comes out as one line that names its file and line.
    """
    loaders = (
        getattr(sys.modules[name], "__loader__", None) for name in sources if name in sys.modules
    )
    if any(getattr(loader, "source", None) not in sources.values() for loader in loaders):
        for name in sources:
            sys.modules.pop(name, None)
    sys.meta_path.insert(0, finder := _Finder(sources))
    try:
        yield
    except Exception as error:
        if not _frames(error, sources):
            raise
        raise InputError(in_one_line(error, sources)) from None
    finally:
        sys.meta_path.remove(finder)


def in_one_line(error: BaseException, sources: Sources) -> str:
    """With its place in the user's code, if it has one."""
    frames = _frames(error, sources)
    cause = (error.__cause__ or error) if frames else error
    place = f"{frames[-1].filename}, line {frames[-1].lineno}: " if frames else ""
    kind = "" if isinstance(cause, InputError) and not frames else f"{type(cause).__name__}: "
    return place + kind + str(cause).strip().partition("\n")[0]


def _frames(error: BaseException, sources: Sources) -> list[traceback.FrameSummary]:
    paths, cause = {source.path for source in sources.values()}, error.__cause__ or error
    return [frame for frame in traceback.extract_tb(cause.__traceback__) if frame.filename in paths]


def resolve(reference: str) -> Any:
    """The object that `module:name` stands for."""
    module, name = module_of(reference), reference.partition(":")[2]
    importlib.import_module(module)
    try:
        return pkgutil.resolve_name(f"{module}:{name}")
    except AttributeError:
        raise InputError(f"{reference}: {module} has nothing named {name!r}") from None


class _Loader(SourceFileLoader):
    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source.path)
        self.source = source

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.source.text, self.path, "exec", dont_inherit=True)


class _Finder(MetaPathFinder):
    def __init__(self, sources: Sources) -> None:
        self.sources = sources

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:  # type: ignore[override]
        if (source := self.sources.get(name)) is None:
            return None
        folders = [os.path.dirname(source.path)] if source.is_package else None
        return importlib.util.spec_from_file_location(
            name, source.path, loader=_Loader(name, source), submodule_search_locations=folders
        )


def _find(name: str) -> Source | None:
    """Looks in the working folder first, and imports nothing."""
    top, *inner = name.split(".")
    if top in sys.stdlib_module_names:
        return None
    spec = (
        sys.modules[top].__spec__
        if top in OUR_PACKAGES
        else PathFinder.find_spec(top, [os.getcwd(), *sys.path])
    )
    for part in inner:
        spec = spec and PathFinder.find_spec(part, _folders(spec))
    if spec is None or not (spec.origin or ".py").endswith(".py"):
        return None
    folders = _folders(spec)
    path = Path(spec.origin or Path(folders[0], "__init__.py"))  # a folder need not have one
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    is_own = not is_installed and top not in OUR_PACKAGES
    return Source(str(path), path.read_bytes() if spec.origin else b"", bool(folders), is_own)


def _folders(spec: ModuleSpec) -> list[str]:
    """Where a package's modules are. Going through a namespace's path would search for it anew."""
    folders = spec.submodule_search_locations or []
    return list(getattr(folders, "_path", folders))


def _imports(name: str, source: Source) -> Iterable[str]:
    """Every name that may be a module which this one imports, in functions too."""
    package = name if source.is_package else name.rpartition(".")[0]
    for node in ast.walk(_parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


@cache
def _parse(source: Source) -> ast.Module:
    try:
        return ast.parse(source.text)
    except SyntaxError as error:
        raise InputError(f"{source.path}, line {error.lineno}: SyntaxError: {error.msg}") from None


@cache
def _bare(source: Source) -> str:
    tree = ast.parse(source.text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    return ast.unparse(tree)
