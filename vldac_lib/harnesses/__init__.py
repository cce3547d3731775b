"""The benchmark harnesses lmms-eval and BALROG, and the server that they query."""
