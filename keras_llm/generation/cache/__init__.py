"""The paged KV cache. Nothing outside this package knows how it is stored.

`layout` says what a block holds, `pool` keeps the blocks, `manager` hands them to sequences within
a budget, and `paged` is how a layer writes and reads them.
"""
