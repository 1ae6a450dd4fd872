"""From a graph to a program: fusion, loop nests, launches and memory."""
