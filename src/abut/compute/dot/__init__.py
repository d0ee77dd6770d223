"""Products on the CPU whose operands are packed in words: bytes, or bfloat16."""
