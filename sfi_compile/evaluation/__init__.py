"""What `sfi eval` measures: the quality of SFI on the user's model and text, beside dense and simpler policies."""
