"""Observes training inside an unedited program, and changes nothing in it.

A framework's observer turns the library calls of any training loop into the same few `events`. `builders` tells of
each loader, wrapper or trainer that is built, and `origins` remembers the line that built it. Nothing here knows of
trials, ranks or reports:

    events.subscribe(events.Stepped, print)
    TorchObserver()
"""
