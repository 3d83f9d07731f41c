"""An analysis in words, tables and charts, and the self-contained HTML page that holds them."""
