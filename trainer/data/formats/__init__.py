"""Readers of tables, archives, shards and array files. Each loads its library only when it is used."""
