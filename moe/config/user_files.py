"""Finds and runs the Python files that define experiments, routers and balancers, and locates their errors."""

import contextlib
import difflib
import functools
import importlib.util
import inspect
import itertools
import runpy
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import FrameType

from moe.errors import Diverged, InputError
from moe.storage.io_errors import WriteError
from moe.storage.paths import expand_user_path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the experiments inside the package, and a clone has them beside it.
SHIPPED_EXPERIMENTS = _PACKAGE_DIRECTORY / "experiments"
if not SHIPPED_EXPERIMENTS.is_dir():
    SHIPPED_EXPERIMENTS = _PACKAGE_DIRECTORY.parent / "experiments"
_STANDARD_LIBRARY_DIRECTORY = Path(sysconfig.get_path("stdlib"))
_INSTALL_DIRECTORY_NAMES = {"site-packages", "dist-packages"}


def is_library_module(module_name: str) -> bool:
    """Returns whether `module_name` belongs to moe, the standard library or an installed package. It imports nothing.

    Any other module is the user's: a script, a notebook, an experiment file, or a package in an editable install.
    """
    package_name = module_name.partition(".")[0]
    if package_name == "moe" or package_name in sys.builtin_module_names:
        return True
    if package_name == "__main__" or not package_name.isidentifier():
        return False
    if package_name in sys.modules:
        spec = getattr(sys.modules[package_name], "__spec__", None)
    else:
        spec = importlib.util.find_spec(package_name)
    if spec is None:
        return False
    if spec.origin == "frozen":
        return True
    locations = [spec.origin] if spec.origin else spec.submodule_search_locations or []
    return any(map(_is_library_path, locations))


@functools.cache
def _is_library_path(location: str) -> bool:
    path = Path(location)
    return path.is_relative_to(_STANDARD_LIBRARY_DIRECTORY) or not _INSTALL_DIRECTORY_NAMES.isdisjoint(path.parts)


def _get_frame_module_name(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _find_user_location(error: BaseException, frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """Returns "FILE, line N" for the syntax error `error`, or else for the last of `frames` in the user's code."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}, line {error.lineno}"
    location = None
    for frame, line_number in frames:
        # A dataclass's generated methods have the globals of the user's module, but no file.
        is_generated = frame.f_code.co_qualname.startswith("__create_fn__")
        if not is_library_module(_get_frame_module_name(frame)) and not is_generated:
            location = f"{frame.f_code.co_filename}, line {line_number}"
    return location


def _describe_error(error: Exception) -> str:
    message = " ".join(str(error).split())
    return message if isinstance(error, InputError) else f"{type(error).__name__}: {message}"


def get_definition_location(function: Callable[..., object]) -> str:
    """Returns "FILE, line N" for the definition of `function`, or of its `__call__` if it is an instance."""
    definition = inspect.unwrap(function if inspect.isfunction(function) else type(function).__call__)
    code = getattr(definition, "__code__", None)
    return f"{code.co_filename}, line {code.co_firstlineno}" if code else type(function).__name__


@contextlib.contextmanager
def translate_user_errors(default_location: Path | str, subject: str = "") -> Iterator[None]:
    """Re-raises an exception from a block that calls the user's code as a one-line `InputError` with file and line.

    Args:
        default_location: The location to report if no frame of the traceback is in the user's code.
        subject: A prefix for the message, such as the name of an arm.
    """
    try:
        yield
    except (Diverged, WriteError):
        raise
    except Exception as error:  # user code may raise anything
        location = _find_user_location(error, traceback.walk_tb(error.__traceback__)) or default_location
        raise InputError(f"{subject}{location}: {_describe_error(error)}") from error


@contextlib.contextmanager
def translate_plugin_errors() -> Iterator[None]:
    """Re-raises an exception from a user's router or balancer as a one-line `InputError` with file and line."""
    try:
        yield
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        # Only `moe.routing` calls a plugin's methods.
        routing_frames = itertools.dropwhile(
            lambda item: not _get_frame_module_name(item[0]).startswith("moe.routing."), frames
        )
        location = _find_user_location(error, routing_frames)
        if location is None:
            raise
        raise InputError(f"{location}: {_describe_error(error)}") from error


def find_experiment_file(name: str) -> Path:
    """Returns the file at the path `name`, or else the shipped experiment of that name."""
    for path in (expand_user_path(name), SHIPPED_EXPERIMENTS / f"{name.removesuffix('.py')}.py"):
        if path.is_file():
            return path
    shipped_names = sorted(path.stem for path in SHIPPED_EXPERIMENTS.glob("*.py"))
    matches = difflib.get_close_matches(Path(name).stem, shipped_names, n=1)
    hint = f"the nearest is {matches[0]}" if matches else f"choose {', '.join(shipped_names)}"
    raise InputError(f"unknown experiment {name}; {hint}")


def get_classes(namespace: Mapping[str, object]) -> list[type]:
    """Returns the classes that a module's `namespace` defines or imports."""
    return [value for value in namespace.values() if isinstance(value, type)]


def load_plugin_classes(name: str) -> list[type]:
    """Runs the experiment or Python file `name`, and returns its classes, including any routers and balancers."""
    path = find_experiment_file(name)
    with translate_user_errors(path):
        return get_classes(runpy.run_path(str(path)))
