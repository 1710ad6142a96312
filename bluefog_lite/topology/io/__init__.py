"""Reads and writes the files of topologies and of networks.

`files.load` and `network_files.load_network` share the first two of their three steps:

1. `source` opens the file, decodes it and recognizes its format.
2. `graph_formats`, `matrix_formats` or `table_rows` parses the text.
3. For a topology, `table_graphs` and `file_graph` find the weights. For a network, `link_tables`
   and `link_figures` find the bandwidths and latencies.

Errors are ValueErrors that call the file "it", because `source.reading` puts the path in front.
`rule` is always the `weights` argument of `load`. It is None to use the file's numbers after
checking their sums, "given" to use them unchecked, or the name of a rule that replaces them.
"""
