"""Markdown that tries to run a script or to load something. Its addresses cannot resolve."""

_SCRIPT = "document.title='hit'"

HOSTILE = [
    f"<script>{_SCRIPT}</script>",
    f'<img src=x onerror="{_SCRIPT}">',
    f'<svg onload="{_SCRIPT}"><style>*{{display:none}}</style>',
    '<iframe src="/health"></iframe><meta http-equiv="refresh" content="0;url=/health">',
    "![a picture](https://leak.invalid/secret.png)",
    "![by reference][one]\n\n[one]: https://leak.invalid/secret.png",
    f"[a script](javascript:{_SCRIPT}) [in capitals](JaVaScRiPt:{_SCRIPT}) <javascript:{_SCRIPT}>",
    f"[in entities](&#106;avascript:{_SCRIPT}) [with a tab](<java\tscript:{_SCRIPT}>)",
    "[data](data:text/html,hit) [a picture's](data:image/png;base64,AAAA) [ours](/api/pull)",
    "[no scheme](//leak.invalid) [a file](file:///notes.txt)",
    f'[quotes](https://leak.invalid/"onmouseover="{_SCRIPT} "a\\" onclick=\\"{_SCRIPT}")',
    f'```"><img/src=x/onerror={_SCRIPT}>\n</code></pre><script>{_SCRIPT}</script>\n```',
    f"| <b>a</b> | b |\n|--:|:-:|\n| <img src=x onerror={_SCRIPT}> | {'wide' * 60} |",
    "long" * 200,
]
