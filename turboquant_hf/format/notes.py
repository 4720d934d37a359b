"""What a row notes about its recent tokens, for the packer to read. Kernels write these notes as they attend."""

# One mask cannot say what is padding: a token that it hides may belong to a document that other calls attend to.
# So each token that waits to be packed has a mark, which only ever rises.
UNSEEN, HIDDEN, SEEN, OPENS_DOCUMENT = range(4)

# The query log is a ring, which takes a vector at every third position, so that it never rivals the keys and values.
# The nth such position goes to slot n % size, from query head n % group. It is scaled, in bf16, and zero for padding.
LOG_SPACING = 3
