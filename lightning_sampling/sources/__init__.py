"""The `Source` interface, sized sources, and all that is done to the rows of any source."""
