"""A run's checkpoints. One replaces the last only when it is on disk and has been read back."""

import contextlib
import errno
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from jaxmcts.training.files import UNFINISHED, flush_to_disk, read_json, write_json

Parts = dict[str, Any]
"""Pytrees of arrays, by name."""

_NOTES_FILE = "notes.json"
_FORMAT_1_STATE = "iteration", "params", "average", "optimizer", "games", "replay"


@contextlib.contextmanager
def _checkpointer() -> Iterator[Any]:
    """Orbax, without the two features that take a folder's path for a glob pattern."""
    arrays = ocp.type_handlers.ArrayHandler(array_metadata_store=None)
    registry = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, type_handler_registry=registry)
    logger = logging.getLogger("absl")  # It warns of those features, and logs what it also raises.
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with ocp.Checkpointer(handler) as checkpointer:
            yield checkpointer
    finally:
        logger.disabled = was_disabled


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _as_numbers(x: Any) -> Any:
    """An array, or its type, with a random key's integers in place of the key."""
    if not _is_key(x):
        return x
    if isinstance(x, jax.Array):
        return jax.random.key_data(x)
    numbers = jax.eval_shape(jax.random.key_data, x)
    return jax.ShapeDtypeStruct(numbers.shape, numbers.dtype, sharding=x.sharding)


def _from_numbers(numbers: Any, like: Any) -> Any:
    return jax.random.wrap_key_data(numbers, dtype=like.dtype) if _is_key(like) else numbers


def _by_name(parts: Parts) -> dict[str, Any]:
    """The arrays under names that suit any file system. Orbax refuses an array of size 0."""
    return {
        f"{name}-{index}": _as_numbers(x)
        for name, part in parts.items()
        for index, x in enumerate(jax.tree.leaves(part))
        if x.size
    }


def _types(part: Any) -> list[list[str]]:
    """Each array's path, and its dtype with its shape."""
    leaves = jax.tree.leaves_with_path(part)
    return [[jax.tree_util.keystr(path), f"{x.dtype}{list(x.shape)}"] for path, x in leaves]


def _fits(name: str, stored: list[list[str]], part: Any) -> bool:
    """Whether stored arrays are those of a part. Optax may rename its fields between releases."""
    if name == "optimizer":
        return [kind for _, kind in stored] == [kind for _, kind in _types(part)]
    return stored == _types(part)


def _read_arrays(path: Path, like: Any, partial: bool = False) -> Any:
    """With `partial`, the stored arrays that `like` lacks are left out."""
    with _checkpointer() as checkpointer:
        arguments = ocp.checkpoint_utils.construct_restore_args(like)
        options = ocp.args.PyTreeRestore(like, restore_args=arguments, partial_restore=partial)
        return checkpointer.restore(path.resolve(), args=options)


def _cause(error: Exception) -> str:
    """The gist of one of orbax's errors, which run to many lines."""
    reasons = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES))
    text = str(error) or type(error).__name__
    return next((reason for reason in reasons if reason in text), text.splitlines()[0][:200])


class Checkpoints:
    """The folder `checkpoints/`, where `N/` holds iteration `N`. All hosts call every method."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "checkpoints"
        if "**" in str(folder.resolve()):
            raise ValueError(
                f"orbax cannot write under a path that has ** in it: {folder.resolve()}"
            )

    def iterations(self) -> list[int]:
        """Those that have a checkpoint, in order."""
        return sorted(int(path.name) for path in self.path.glob("*") if path.name.isdecimal())

    def restore(self, like: Parts, optional: tuple[str, ...] = ()) -> tuple[Parts, dict[str, Any]]:
        """The last checkpoint's parts, with the types and shardings of `like`, and its notes.

        A part is left out if format 1 lacks it, or if it is `optional` and has other shapes.
        """
        *earlier, last = self.iterations()
        path = self.path / str(last)
        try:
            if (path / "notes").is_dir():
                return self._restore_format_1(path, like, optional)
            stored = read_json(path / _NOTES_FILE)
            notes, types = stored["notes"], stored["arrays"]
            unlike = {name for name in like if not _fits(name, types[name], like[name])}
            if not unlike - set(optional):
                like = {name: part for name, part in like.items() if name not in unlike}
                return self._restore_parts(path, like), notes
        except Exception as error:  # Orbax and its storage library raise many kinds.
            remedy = f": move it away to resume from {earlier[-1]}" if earlier else ""
            raise ValueError(
                f"cannot read the checkpoint {path}: {_cause(error)}{remedy}"
            ) from error
        name = min(unlike - set(optional))
        theirs, ours = ({" ".join(x) for x in found} for found in (types[name], _types(like[name])))
        raise ValueError(
            f"{path} is for another network or game: its {name} has"
            f" {min(theirs - ours, default='nothing').strip()} where this run needs"
            f" {min(ours - theirs, default='nothing').strip()}"
        )

    def _restore_parts(self, path: Path, like: Parts) -> Parts:
        arrays = _read_arrays(path / "arrays", _by_name(like), partial=True)

        def restored(name: str, part: Any) -> Any:
            arrays_of_part = (
                _from_numbers(arrays[f"{name}-{index}"], x)
                if x.size
                else jnp.zeros(x.shape, x.dtype, device=x.sharding)
                for index, x in enumerate(jax.tree.leaves(part))
            )
            return jax.tree.unflatten(jax.tree.structure(part), arrays_of_part)

        return {name: restored(name, part) for name, part in like.items()}

    def _restore_format_1(
        self, path: Path, like: Parts, optional: tuple[str, ...]
    ) -> tuple[Parts, dict[str, Any]]:
        """Format 1 holds orbax's own pytree of the state, and the rival's parameters."""
        state = {name: like[name] for name in _FORMAT_1_STATE if name not in optional}
        wanted, arrays = {"state": state, "rival": like["rival"].params}, path / "arrays"
        with tempfile.TemporaryDirectory() as scratch:
            if not (arrays / "manifest.ocdbt").exists():
                # Under a path with brackets, orbax never listed its one process's files here.
                arrays = Path(shutil.copytree(arrays, Path(scratch, "arrays")))
                shutil.copytree(arrays / "ocdbt.process_0", arrays, dirs_exist_ok=True)
            found = _read_arrays(arrays, jax.tree.map(_as_numbers, wanted), partial=bool(optional))
        found = jax.tree.map(_from_numbers, found, wanted)
        rival = like["rival"]._replace(params=found["rival"])
        return found["state"] | {"rival": rival}, read_json(path / "notes" / "metadata")

    def save(self, iteration: int, parts: Parts, notes: dict[str, Any]) -> None:
        """Writes a checkpoint, reads it back, and only then removes the others."""
        final, is_first_host = self.path / str(iteration), jax.process_index() == 0
        draft, arrays = final.with_suffix(UNFINISHED), _by_name(parts)
        if is_first_host:
            self._remove(keep=self.iterations())
        multihost_utils.sync_global_devices("cleared")
        try:
            draft.mkdir(parents=True, exist_ok=True)
            with _checkpointer() as checkpointer:
                checkpointer.save((draft / "arrays").resolve(), args=ocp.args.PyTreeSave(arrays))
            jax.block_until_ready(_read_arrays(draft / "arrays", arrays))
            multihost_utils.sync_global_devices("read back")
            if is_first_host:
                types = {name: _types(part) for name, part in parts.items()}
                write_json(draft / _NOTES_FILE, {"notes": notes, "arrays": types})
                for path in [*draft.rglob("*"), draft]:
                    flush_to_disk(path)
                draft.rename(final)
                flush_to_disk(self.path)
        except Exception as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise OSError(f"cannot write the checkpoint {final}: {_cause(error)}") from error
        if is_first_host:
            self._remove(keep=[iteration])
        multihost_utils.sync_global_devices("saved")

    def _remove(self, keep: list[int]) -> None:
        """Removes other checkpoints, and the remains of unfinished ones."""
        for path in list(self.path.glob("*")):
            if path.name.isdecimal() and int(path.name) not in keep:
                # Renamed first, so that half of a checkpoint never passes for a whole one.
                shutil.rmtree(path.rename(path.with_suffix(UNFINISHED)))
            elif path.suffix.startswith((UNFINISHED, ".orbax-checkpoint-tmp")):
                shutil.rmtree(path)
