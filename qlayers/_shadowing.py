"""Our other packages have ordinary names, which a user's own files may have too."""

from importlib.util import find_spec
from pathlib import Path


def check(package: str) -> None:
    """Raises if importing `package` would find something other than the one installed beside qlayers."""
    spec, ours = find_spec(package), Path(__file__).resolve().parents[1] / package
    if spec is None or (spec.origin and Path(spec.origin).resolve().parent == ours):
        return
    found = spec.origin or next(iter(spec.submodule_search_locations or ()), package)
    raise ImportError(
        f"{found} shadows qlayers' own package {package} ({ours}); rename it, or move it off sys.path",
        name=package,
    )
