"""Questions about FX graphs, and edits of them, that several passes share."""
