"""Small documents, and games over them."""

import json

from saltus.envs.documents import Documents

PAGES = [
    "Contents of the report.",
    "Ada Vell built the mill.",
    "It burned down in 1802.",
    "The bridge is of stone.",
    "Tolls on the bridge were dropped.",
]
MILL = {"question": "Who built the mill?", "answer": "Ada Vell", "evidence_pages": [2], "split": "train"}
LOCKED = f"/Encrypt <</Filter /Standard /V 1 /R 2 /P -4 /O <{'11' * 32}> /U <{'22' * 32}>>> /ID [<00> <00>]"


def write_pdf(path, pages=PAGES, trailer=""):
    kids = " ".join(f"{4 + 2 * at} 0 R" for at in range(len(pages)))
    objects = [
        "<</Type /Catalog /Pages 2 0 R>>",
        f"<</Type /Pages /Kids [{kids}] /Count {len(pages)} /MediaBox [0 0 200 100]>>",
        "<</Type /Font /Subtype /Type1 /BaseFont /Helvetica>>",
    ]
    for at, text in enumerate(pages):
        ink = f"BT /F 10 Tf 10 50 Td ({text}) Tj ET" if text else f"10 10 {10 + at} 20 re f"
        objects += [
            f"<</Type /Page /Parent 2 0 R /Resources <</Font <</F 3 0 R>>>> /Contents {5 + 2 * at} 0 R>>",
            f"<</Length {len(ink)}>>\nstream\n{ink}\nendstream",
        ]
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    end = f"trailer\n<</Size {len(objects) + 1} /Root 1 0 R {trailer}>>\nstartxref\n{len(body)}\n%%EOF\n"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes((body + table + end).encode())
    return path


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def files_in(folder, rows=(MILL,), corpus=None):
    """The settings for these questions, by default about `PAGES` as text."""
    if corpus is None:
        (corpus := folder / "report.txt").write_text("\f".join(PAGES) + "\f")
    return {"file": write_rows(folder / "questions.jsonl", rows), "corpus": corpus, "cache": folder / "cache"}


def begun(folder, row=MILL, corpus=None, **settings):
    env = Documents(**files_in(folder, [MILL | row], corpus), **settings)
    env.opening = env.reset(env.tasks("train")[0], 0)
    return env
