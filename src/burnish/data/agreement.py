"""Has every rank of a run encode its rows, and makes sure that they all end up with the same ones."""

from collections.abc import Callable

from burnish.data.cache import cache_folder
from burnish.data.rows import Rows
from burnish.data.store import Examples
from burnish.errors import InputError
from burnish.world import world


def encode_on_all_ranks(rows: Rows, encode: Callable[[], Examples]) -> Examples:
    """One rank on each machine goes first, if the cache can then serve the others."""
    ranks = world()
    if ranks.size == 1:
        return encode()
    leads = ranks.local_rank == 0 or rows.is_stream or cache_folder() is None
    early, late = _in_turn(encode, leads), _in_turn(encode, not leads)
    examples = early if leads else late
    assert examples is not None
    seen = ranks.gather((examples.report.num_rows, examples.digest(len(examples.owners))))
    for rank, (num_rows, digest) in enumerate(seen):
        if (num_rows, digest) != seen[0]:
            how = "other tokens" if num_rows == seen[0][0] else f"{num_rows:,} rows, not {seen[0][0]:,}"
            raise InputError(
                f"Rank {rank} has other data than rank 0: {how}. Give every rank the whole dataset, which burnish "
                "shares out itself, and give a seed to whatever shuffles, splits or draws rows."
            )
    return examples


def _in_turn(encode: Callable[[], Examples], is_our_turn: bool) -> Examples | None:
    """All ranks wait for those whose turn it is, and refuse what any of them refuses."""
    try:
        examples = encode() if is_our_turn else None
    except InputError as error:
        world().gather(str(error))
        raise
    for refusal in filter(None, world().gather("")):
        raise InputError(refusal)
    return examples
