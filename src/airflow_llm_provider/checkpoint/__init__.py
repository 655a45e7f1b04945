"""All that is stored: a destination's plan, parts, journal and calls, and the answer cache.

A stored answer is right if the same model would be sent the same request. Three words say how that is known:

- The *fingerprint* lists the model's identity, and the job's arguments that change answers.
- A *digest* hashes a part's rows and requests themselves.
- A *stamp* is a shortcut, as a file's size and ETag are. While it is the same, nothing has changed. When it differs,
  something may have, and the requests decide.
"""
