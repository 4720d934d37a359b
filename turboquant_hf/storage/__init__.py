"""Where the bytes live: the page pool, the sequences, the packer and saved layers."""
