"""Tables as people save them. Only `columns` and `encoding` are free of pyarrow."""
