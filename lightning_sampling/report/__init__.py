"""Show people the data: an epoch's preview, a step's rows, marked samples and means by source."""
