"""Sentiment with `neutral`, routing with `other`, and topics with no such label."""

from collections.abc import Iterator

from benchmarks.answers.engines import Engine
from benchmarks.answers.marks import Mark

SENTIMENT = {
    "positive": [
        "I love this blender, it works perfectly.",
        "The staff were kind and the room was spotless.",
        "Best concert I have been to in years!",
        "The battery lasts far longer than I hoped.",
        "What a lovely surprise, thank you.",
        "Five stars. I would buy it again.",
        "The soup was rich and full of flavour.",
        "Setup took two minutes and everything just worked.",
        "My kids can't stop playing with it.",
        "A moving story, beautifully told.",
        "Not bad at all, I'm really pleased.",
        "Support solved my problem straight away.",
        "These boots are so comfortable.",
        "Great value for the price.",
        "The new update is a big improvement.",
        "We had a wonderful week by the lake.",
        "She is the best teacher I ever had.",
        "It arrived early and looks fantastic.",
        "I was sceptical, but it won me over.",
        "Highly recommended.",
    ],
    "negative": [
        "It broke after two days.",
        "The waiter was rude and the food was cold.",
        "A total waste of money.",
        "I want those two hours of my life back.",
        "The app crashes every time I open it.",
        "Never staying here again.",
        "The seams came apart in the first wash.",
        "Nobody answered my emails. Awful.",
        "Far too loud, and it smells of burning.",
        "I expected much better.",
        "The plot was dull and the acting worse.",
        "We waited three hours for nothing.",
        "This is not worth the price.",
        "The screen scratches if you look at it.",
        "I regret buying this sofa.",
        "Our flight was cancelled and no one helped.",
        "The coffee tasted like dishwater.",
        "One star, and that is generous.",
        "The instructions make no sense.",
        "Sadly, it did not fit and I can't return it.",
    ],
    "neutral": [
        "The box contains a cable and a manual.",
        "The shop opens at nine.",
        "I ordered the blue one on Tuesday.",
        "The film is two hours long.",
        "The hotel is on Station Road.",
        "It comes in three sizes.",
        "The meeting was moved to room 4.",
        "This model uses two AA batteries.",
        "We took the train to Leeds.",
        "The menu lists soup and sandwiches.",
        "It was okay, nothing special.",
        "The book has twelve chapters.",
        "Does it come with a charger?",
        "The update was released in March.",
        "The table is made of pine.",
        "I have not used it yet.",
        "An average phone, neither good nor bad.",
        "The parcel weighs two kilos.",
        "My sister has the same model.",
        "Tickets are sold at the door.",
    ],
}
ROUTING = {
    "billing": [
        "My card was charged twice.",
        "Can I get a copy of last month's invoice?",
        "Why did my subscription price go up?",
        "I still have not received my refund.",
        "There is a fee on my statement that I don't recognise.",
        "How do I change my payment method?",
        "The discount was not taken off my total.",
        "Please add our VAT number to the bill.",
        "Can I pay in instalments?",
        "My payment was declined.",
        "You took $40 instead of $14.",
        "When is my next payment due?",
        "I was billed after I cancelled.",
        "The tax on my receipt looks wrong.",
        "Do you accept bank transfers?",
    ],
    "shipping": [
        "My package has not arrived.",
        "The tracking number shows no movement.",
        "Can you deliver on Saturday?",
        "The courier left it at the wrong house.",
        "Do you ship to Canada?",
        "I need to change the delivery address.",
        "My order is stuck at customs.",
        "When will my order be dispatched?",
        "It says delivered, but nothing came.",
        "Is express delivery available?",
        "The driver never rang the bell.",
        "Only one of my two boxes turned up.",
        "How long does postage to Spain take?",
        "Can I collect the parcel from the depot?",
        "The shipment was sent back to you.",
    ],
    "technical support": [
        "The app crashes when I open it.",
        "I get error 502 on the login page.",
        "My router keeps dropping the connection.",
        "The screen stays black after the update.",
        "How do I install the driver on Linux?",
        "Bluetooth will not pair.",
        "The password reset link does not work.",
        "My files are not syncing.",
        "The printer is not detected.",
        "There is no sound from the speakers.",
        "The website freezes in Firefox.",
        "The device will not turn on.",
        "Export to PDF gives an empty file.",
        "The firmware upgrade failed halfway.",
        "The camera shows only a green picture.",
    ],
    "other": [
        "Are you hiring at the moment?",
        "I am a journalist and would like an interview.",
        "Happy new year to the whole team!",
        "Who founded your company?",
        "Would you sponsor our football club?",
        "What is a good recipe for pancakes?",
        "I left my scarf in your office.",
        "Do you offer tours for schools?",
        "I like your new logo.",
        "Is there parking near your building?",
        "What will the weather be tomorrow?",
        "Can I bring my dog to your event?",
        "Please pass my greetings to Maria.",
        "I am writing a thesis on retail history.",
        "Who won the match last night?",
    ],
}
TOPICS = {
    "sports": [
        "United won 3-1 after extra time.",
        "She broke the 200 metres record.",
        "The champion lost in straight sets.",
        "The coach named his squad for the final.",
        "Rain stopped play on the third day.",
        "He took the yellow jersey in the Alps.",
        "The boxer retired undefeated.",
        "A late penalty decided the derby.",
        "The rookie scored forty points.",
        "Kenya swept the marathon podium.",
    ],
    "politics": [
        "Parliament passed the bill by six votes.",
        "The mayor will run for a third term.",
        "Coalition talks broke down overnight.",
        "The president vetoed the law.",
        "Turnout in the election was low.",
        "The minister resigned on Monday.",
        "The opposition called for a referendum.",
        "Senators questioned the nominee.",
        "The two countries signed a treaty.",
        "The party chose a new leader.",
    ],
    "business": [
        "Shares fell after weak quarterly profits.",
        "The airline is buying its rival.",
        "The retailer will close forty stores.",
        "The start-up raised ten million dollars.",
        "Sales of cars rose by four percent.",
        "The bank named a new chief executive.",
        "The brewer filed for bankruptcy.",
        "Investors welcomed the higher dividend.",
        "The firm will list on the stock exchange.",
        "Exports lifted the steelmaker's revenue.",
    ],
    "science": [
        "Astronomers found a planet with two suns.",
        "A new species of frog was described.",
        "The fossil is 90 million years old.",
        "Physicists measured the mass of the neutrino.",
        "The gene controls how leaves grow.",
        "The probe sent back samples of an asteroid.",
        "Chemists made a faster catalyst.",
        "Ice cores reveal an ancient eruption.",
        "Mice sleep less when the neurons fire.",
        "The telescope saw the oldest galaxy yet.",
    ],
}
ROUTING_QUESTION = "Which department should handle this message?"
TASKS = [
    ("sentiment", SENTIMENT, "What is the sentiment of the text?"),
    ("routing", ROUTING, ROUTING_QUESTION),
    ("topics", TOPICS, None),
]


def classify(engine: Engine) -> Iterator[Mark]:
    for task, cases, instruction in TASKS:
        pairs = _pairs(cases)
        answers = engine.classify([text for text, _ in pairs], list(cases), instruction)
        for (text, label), answer in zip(pairs, answers, strict=True):
            rows = {f"Classification: {task}": answer == label}
            if label in ("neutral", "other"):
                rows[f"Classification: {task}, the `{label}` texts"] = answer == label
            yield Mark(text, answer, rows)


def choose(engine: Engine) -> Iterator[Mark]:
    """The labels are only in the schema: the prompt does not name them."""
    pairs = _pairs(ROUTING)
    prompts = [f"{ROUTING_QUESTION}\n\n{text}" for text, _ in pairs]
    replies = engine.choose(prompts, list(ROUTING))
    for (text, label), reply in zip(pairs, replies, strict=True):
        yield Mark(text, reply, {"Routing by a chat whose schema is the labels": reply == label})


def _pairs(cases: dict[str, list[str]]) -> list[tuple[str, str]]:
    return [(text, label) for label, texts in cases.items() for text in texts]
