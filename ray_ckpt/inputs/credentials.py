"""Recognises credentials, certificates and proxy settings by their names.

They are inputs, with two special rules. One that `after_restore` reads again stops being an input
(renewal.py), and a credential file that is absent is always a change (absence.py).
"""

import re

_SECRET_WORD = (
    r"(?i)(^|[^a-z])(token|stored_tokens|secrets?|passw(or)?d|pgpass(word)?|passphrase|credentials?|jwt|netrc"
    r"|pem|crt|certs?|certificates?|ca.bundle|proxy|kubeconfig|dsn|database.url"
    r"|[a-z]*[_.-]key|(api|access|private|secret)key)($|[^a-z])"
)
_SECRET_FOLDER = r"/(secrets|secrets-store|\.aws|\.azure|\.ssh|\.kube|\.docker|gcloud|ssl)/"


def is_variable(name: str) -> bool:
    return bool(re.search(_SECRET_WORD, name))


def is_file(path: str) -> bool:
    name = path.rpartition("/")[2]
    if name.endswith((".py", ".pyc", ".so")):
        return False
    return bool(re.search(_SECRET_WORD, name) or re.search(_SECRET_FOLDER, path))
