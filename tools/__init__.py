"""What measures and stresses moonlink: the benchmark, the chaos run and the fuzzers."""
