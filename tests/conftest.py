import os

# Child processes must import the installed package, not the uncompiled checkout they start in.
os.environ["PYTHONSAFEPATH"] = "1"
