"""From a prepared graph to something that runs, or to code for another tool."""
