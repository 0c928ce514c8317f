"""The limit on a solver's working memory."""

MEMORY_LIMIT = 4 * 2**30


def require_memory(size: float, what: str, instead: str) -> None:
    """Refuse a request for `size` bytes, before they are spent, if that is past the limit."""
    if size > MEMORY_LIMIT:
        raise ValueError(
            f"{what} would need {size / 2**30:,.1f} GiB of memory, past the limit of "
            f"{MEMORY_LIMIT / 2**30:.0f} GiB. {instead}"
        )


def require_history_memory(size: float) -> None:
    require_memory(size, "history=True", "Lower max_steps, or watch the run through a callback.")
