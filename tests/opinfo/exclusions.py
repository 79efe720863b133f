"""The entries that the sweep treats apart, each with its reason."""


def _because(reason, names):
    return dict.fromkeys(names.split(), reason)


NOT_RUN = _because(
    "it compiles CUDA source of its own",
    """jiterator_unary jiterator_binary jiterator_binary_return_by_ref jiterator_2inputs_2outputs
    jiterator_4inputs_with_extra_args""",
)

# Compiled and run, but compared in shape and dtype alone.
NOT_COMPARED = _because(
    "its result is uninitialized", "empty empty_like empty_permuted empty_strided new_empty new_empty_strided"
)
