"""Records from one-line texts, with typed fields and again with every field a `str`."""

import datetime
import json
import re
from collections.abc import Iterator
from typing import Annotated, Any

from dateutil import parser
from pydantic import BaseModel, Field, create_model

from benchmarks.answers.engines import Engine
from benchmarks.answers.marks import Mark


class Payment(BaseModel):
    payer: str
    amount: float
    date: datetime.date


class Appointment(BaseModel):
    name: str
    date: datetime.date
    time: datetime.time


class Contact(BaseModel):
    name: Annotated[str, Field(pattern=r"^\w+ \w+$")]
    city: str | None = None
    age: int | None = None
    email: str | None = None


# A text, then the value of each field in the record's order.
PAYMENTS = [
    ("Ana Silva paid $120 on 3 March 2024.", "Ana Silva", 120, "2024-03-03"),
    ("On 17 July 2023, Tom Reed paid $45.50.", "Tom Reed", 45.5, "2023-07-17"),
    ("Received $980 from Li Wei on January 9, 2025.", "Li Wei", 980, "2025-01-09"),
    ("Omar Haddad sent 75 euros on 21st May 2022.", "Omar Haddad", 75, "2022-05-21"),
    ("2024-11-30: Eva Novak paid 310.25 EUR.", "Eva Novak", 310.25, "2024-11-30"),
    ("Raj Patel paid £1,250 on 28/02/2023.", "Raj Patel", 1250, "2023-02-28"),
    ("Mia Jones paid $19.99 on 12/25/2021.", "Mia Jones", 19.99, "2021-12-25"),
    ("José Núñez paid €64 on 14.08.2024.", "José Núñez", 64, "2024-08-14"),
    ("Sept. 5, 2020: $2,400.00 came from Kim Park.", "Kim Park", 2400, "2020-09-05"),
    ("Zoë Müller paid $8 on the 1st of June 2019.", "Zoë Müller", 8, "2019-06-01"),
    ("Ben Cole wired $15,000 on 30 Oct 2018.", "Ben Cole", 15000, "2018-10-30"),
    ("Sara Lund paid $33 on Friday, 12 April 2024.", "Sara Lund", 33, "2024-04-12"),
    ("Ivan Petrov paid $510 on 06-Dec-2022.", "Ivan Petrov", 510, "2022-12-06"),
    ("Amy Chen paid forty dollars on February 2nd, 2021.", "Amy Chen", 40, "2021-02-02"),
    ("René Côté paid $0.75 on 2023/07/19.", "René Côté", 0.75, "2023-07-19"),
    ("Dated 29 February 2020: Joe King paid $61.", "Joe King", 61, "2020-02-29"),
    ("Nina Ross settled her $204 bill on 11 November 1999.", "Nina Ross", 204, "1999-11-11"),
    ("A fee of $12.30 was paid by Sam Ito on Aug 23 2025.", "Sam Ito", 12.3, "2025-08-23"),
    ("Lars Søren paid 499 kroner on 20 January 2026.", "Lars Søren", 499, "2026-01-20"),
    ("Ada Okafor paid $87 on 9 September 2017.", "Ada Okafor", 87, "2017-09-09"),
    ("On March 31st 2016 Paul Weber paid $1,099.95.", "Paul Weber", 1099.95, "2016-03-31"),
    ("Lucy Hart paid $5 on 24 Dec. 2023 by card.", "Lucy Hart", 5, "2023-12-24"),
    ("Invoice 7731: Max Berg paid $260 on 15 June 2024.", "Max Berg", 260, "2024-06-15"),
    ("Inês Gonçalves paid €72.10 on 2 May 2025.", "Inês Gonçalves", 72.1, "2025-05-02"),
    ("Ed Shaw paid $640 in cash on 19-10-2021.", "Ed Shaw", 640, "2021-10-19"),
    ("Yuki Sato paid 3000 yen on 7 July 2022.", "Yuki Sato", 3000, "2022-07-07"),
]
APPOINTMENTS = [
    ("Anna Berg is booked for 4 May 2025 at 14:30.", "Anna Berg", "2025-05-04", "14:30"),
    ("Carl Diaz comes on June 18, 2024 at 9:15 am.", "Carl Diaz", "2024-06-18", "09:15"),
    ("See Léa Fournier at 3 pm on 22 March 2023.", "Léa Fournier", "2023-03-22", "15:00"),
    ("Dan Wu: 2025-01-27, 08:00.", "Dan Wu", "2025-01-27", "08:00"),
    ("Ella Moss is due at noon on 10 October 2024.", "Ella Moss", "2024-10-10", "12:00"),
    ("Book Finn Ryan for 16/09/2025 at 5:45 pm.", "Finn Ryan", "2025-09-16", "17:45"),
    ("Gina Rossi visits on Nov 3rd 2022 at 11am.", "Gina Rossi", "2022-11-03", "11:00"),
    ("Hugo Lind, 1 December 2026, 16:20.", "Hugo Lind", "2026-12-01", "16:20"),
    ("At 7:30 pm on 13 Feb 2024 we meet Iris Bell.", "Iris Bell", "2024-02-13", "19:30"),
    ("Jörg Bäcker comes on 25.04.2025 at 10:05.", "Jörg Bäcker", "2025-04-25", "10:05"),
    ("Kate Fox is in on Monday 8 July 2024 at 1 pm.", "Kate Fox", "2024-07-08", "13:00"),
    ("Leo Marsh has 6:50 am on August 29, 2023.", "Leo Marsh", "2023-08-29", "06:50"),
    ("Mona Aziz is set for 5 Jan 2027 at 18:10.", "Mona Aziz", "2027-01-05", "18:10"),
    ("Ned Price arrives on 04/17/2025 at 2:25 PM.", "Ned Price", "2025-04-17", "14:25"),
    ("Olga Ivanova: the 30th of May 2024, 9 am.", "Olga Ivanova", "2024-05-30", "09:00"),
    ("Pete Long is booked at 20:00 on 2 April 2021.", "Pete Long", "2021-04-02", "20:00"),
]
CONTACTS = [
    ("Chloé Lefèvre, 31, lives in Lyon.", "Chloé Lefèvre", "Lyon", 31, None),
    ("Write to André Pérez at ap@example.com.", "André Pérez", None, None, "ap@example.com"),
    ("Björn Åberg is 58 years old.", "Björn Åberg", None, 58, None),
    ("Mary Hill (mh@example.org) lives in Leeds.", "Mary Hill", "Leeds", None, "mh@example.org"),
    ("Łukasz Wójcik, aged 44, is from Warsaw.", "Łukasz Wójcik", "Warsaw", 44, None),
    ("Our new member is John Ward.", "John Ward", None, None, None),
    ("Sofía Ruiz, sr@example.com, 27, Madrid.", "Sofía Ruiz", "Madrid", 27, "sr@example.com"),
    ("Renée Dubois moved to Paris.", "Renée Dubois", "Paris", None, None),
    ("Tim Gray, 19, uses tg@example.net.", "Tim Gray", None, 19, "tg@example.net"),
    ("João Araújo of Porto is 63.", "João Araújo", "Porto", 63, None),
    ("Please call Günter Köhler.", "Günter Köhler", None, None, None),
    ("Ruth Adams is 72 and lives in Boston.", "Ruth Adams", "Boston", 72, None),
    ("Tomáš Dvořák works in Prague.", "Tomáš Dvořák", "Prague", None, None),
    ("ek@example.com belongs to Emma Kent, 35.", "Emma Kent", None, 35, "ek@example.com"),
    ("Çelik Öztürk, 40, lives in Izmir.", "Çelik Öztürk", "Izmir", 40, None),
    ("Noah Webb from Denver turned 23.", "Noah Webb", "Denver", 23, None),
    ("Siobhán Byrne: sb@example.org, Dublin.", "Siobhán Byrne", "Dublin", None, "sb@example.org"),
    ("Aimée Noël is 29.", "Aimée Noël", None, 29, None),
]
RECORDS: dict[type[BaseModel], list[Any]] = {
    Payment: PAYMENTS,
    Appointment: APPOINTMENTS,
    Contact: CONTACTS,
}
KINDS = {"payer": "names", "name": "names", "amount": "amounts", "date": "dates", "time": "times"}


def typed(engine: Engine) -> Iterator[Mark]:
    for record, cases in RECORDS.items():
        yield from _marks(engine, record, cases, "typed")


def as_strings(engine: Engine) -> Iterator[Mark]:
    """What the model reads from the text when no type stands in its way."""
    for record, cases in RECORDS.items():
        fields: dict[str, Any] = {
            name: (str, ...) if field.is_required() else (str | None, None)
            for name, field in record.model_fields.items()
        }
        yield from _marks(engine, create_model(record.__name__, **fields), cases, "as `str`")


def _marks(engine: Engine, record: type[BaseModel], cases: list[Any], how: str) -> Iterator[Mark]:
    prompts = [f"Extract the {record.__name__.lower()} as JSON.\n\n{case[0]}" for case in cases]
    for (text, *values), reply in zip(cases, engine.typed(prompts, record), strict=True):
        try:
            found = json.loads(reply)
        except ValueError:  # cut off
            found = None
        rows: dict[str, bool] = {}
        for name, expected in zip(record.model_fields, values, strict=True):
            row = f"Extraction, {how}: {KINDS.get(name, 'optional fields')}"
            right = found is not None and is_right(name, found.get(name), expected)
            rows[row] = rows.get(row, True) and right
        yield Mark(text, reply, {f"Extraction, {how}: whole records": all(rows.values()), **rows})


def is_right(field: str, found: Any, expected: Any) -> bool:
    """Any spelling of the right value counts, so that a `str` field is not at a disadvantage."""
    if expected is None or found is None:
        return expected is None and not found
    text = str(found).strip()
    if field in ("date", "time"):
        return expected in _readings(text, "%Y-%m-%d" if field == "date" else "%H:%M")
    if field in ("amount", "age"):
        numbers = re.findall(r"\d+(?:\.\d+)?", text.replace(",", "").replace("forty", "40"))
        return list(map(float, numbers)) == [expected]
    return text == expected


def _readings(text: str, form: str) -> set[str]:
    """The text's date or time, whether the day or the month comes first."""
    text = re.sub(r"(?i)^noon$", "12:00", text)
    is_iso = re.match(r"\d{4}-", text)
    try:
        return {
            parser.parse(text, dayfirst=day_first, fuzzy=True, ignoretz=True).strftime(form)
            for day_first in ([False] if is_iso else [False, True])
        }
    except (ValueError, OverflowError):
        return set()
