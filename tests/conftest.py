import os
import signal

# Child processes must import the installed package, not the uncompiled checkout they start in.
os.environ["PYTHONSAFEPATH"] = "1"
# A shell's background job ignores Ctrl-C, and so would the children that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)
