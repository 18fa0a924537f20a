"""The stand-in for flash-attn 2. The `stand_ins` module gives its parts their real names."""
