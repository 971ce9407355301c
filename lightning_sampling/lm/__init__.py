"""Turn rows into batches for a language model.

    forms, encoder   recognize a row's form, and tokenize it into a document (chats: `chat/`)
    unused, kept     refuse what the tokens would leave out, or carry it into the batch
    documents        read any range of any document, without copying the rest
    overflow         split, truncate or drop documents, into pieces that fit a sequence
    long_rows        find the documents that may not be cut, and explain the error
    packing          choose the pieces of each sequence, from their lengths alone
    sample, batch    join pieces into samples, and lay samples out as tensors

Packing turns a source of documents into a source of sequences before any sampling, so the order
never needs to know what a sample is.
"""
