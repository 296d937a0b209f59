"""Counting a query's tokens with its model's own tokenizer."""

import asyncio
from itertools import accumulate

from mlsched.serving.protocol import Refusal
from mlsched.serving.signature import Array

MAX_TEXT_BYTES, MAX_QUERY_BYTES = 256 << 10, 2 << 20
#: More than this is counted in a thread, so that other queries need not wait.
_QUICK_BYTES = 4096


class TokenCounter:
    def __init__(self, definition: str) -> None:
        from tokenizers import Tokenizer  # only text models need it

        self._tokenizer = Tokenizer.from_str(definition)

    async def offsets(self, inputs: list[Array], max_size: int) -> list[int]:
        """The tokens before each item, and then the total. Two inputs make pairs of texts."""
        lengths = [len(text) for array in inputs for text in array]
        for what, length, limit in (
            ("a text", max(lengths), MAX_TEXT_BYTES),
            ("the query's text", sum(lengths), MAX_QUERY_BYTES),
        ):
            if length > limit:
                raise Refusal(413, f"{what} has {length} bytes; the limit is {limit >> 10}K")
        is_quick = sum(lengths) + len(lengths) <= _QUICK_BYTES
        offsets = self._count(inputs) if is_quick else await asyncio.to_thread(self._count, inputs)
        if offsets[-1] > max_size:
            limit_text = f"the limit is {max_size} (`serve --max-size`)"
            raise Refusal(400, f"the query has {offsets[-1]} tokens; {limit_text}")
        return offsets

    def _count(self, inputs: list[Array]) -> list[int]:
        try:
            columns = [[text.decode() for text in array] for array in inputs]
        except UnicodeDecodeError as error:
            raise Refusal(400, f"a text is not UTF-8: {error.reason}") from None
        items = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
        encoded = self._tokenizer.encode_batch_fast(items)
        return [0, *accumulate(max(1, len(each)) for each in encoded)]
