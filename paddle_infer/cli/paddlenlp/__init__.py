"""The scripts in tools/, when they are given the flags of PaddleNLP's scripts. See docs/reference/paddlenlp.md."""
