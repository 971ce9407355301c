"""Show the mixture: the preview, its table and plot, a step's rows, and a metric by source."""
