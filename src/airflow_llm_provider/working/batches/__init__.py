"""Works on a job through a service's batch API.

The job runs in *rounds*. A round is an ordinary run, whose rows get their replies from the batches that have ended.
A row whose reply hasn't come is put off, and its request joins a new batch unless it is in one already. If any row was
put off, the round ends with ``Waiting``, and the next begins when a batch has ended. Nothing passes from one round to
the next but through the destination, so a deferral, a retry and a kill are all alike.
"""
