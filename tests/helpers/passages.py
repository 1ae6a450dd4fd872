"""Text of two kinds: what comes with Python, to compress on, and passages to judge the result by.

The passages are model-written. They have a story, news, talk, a recipe, a letter and a lesson.
"""

import re

PASSAGES = [
    "The lighthouse keeper had not spoken to anyone in nine days when the boat appeared. It came "
    "out of the fog with its sail torn and nobody at the tiller. Marta pulled on her boots, took "
    "the lantern from its hook, and went down the wet steps to the landing. In the bottom of the "
    "boat lay a boy of about twelve, asleep under a heap of nets. She carried him up to the "
    "kitchen and set him by the stove. When he woke he asked for water, and then he asked whether "
    "this was still Norway. She told him that it had never been Norway, and he began to laugh.",
    "The city council voted seven to two on Tuesday to close the old harbour bridge to cars from "
    "next April. Engineers told the meeting that salt has eaten into the steel faster than "
    "expected, and that repairs would cost about 48 million dollars. Shop owners on the east bank "
    "said they feared losing a third of their customers. The mayor promised a free ferry every "
    "ten minutes until a new crossing is built. Opponents called the plan rushed, and said they "
    "would ask a judge to delay it. A public hearing has been set for the first week of March.",
    "Hi, I ordered a pair of running shoes last Friday and they still haven't arrived. Could you "
    "check where they are? Of course, I'm sorry about the wait. Do you have the order number? "
    "Yes, it's 55821. Thanks. It looks like the parcel was sent to your old address. Oh no, I "
    "moved in June and forgot to change it! Don't worry, I can send another pair today, and you "
    "won't be charged. That would be great, because my race is on Sunday. They should be with "
    "you by Thursday evening. Is there anything else I can help you with? No, that's everything.",
    "Soak the beans overnight in plenty of cold water. The next day, fry two chopped onions in "
    "olive oil until they are soft and golden. Add the garlic, a spoonful of smoked paprika and a "
    "tin of tomatoes, and let it bubble for five minutes. Tip in the drained beans, cover them "
    "with stock, and simmer gently for an hour and a half. Do not add salt until the end, or the "
    "skins will stay tough. Stir in a handful of spinach just before serving. The stew tastes "
    "even better the day after, with thick slices of toasted bread and a squeeze of lemon.",
    "Dear Aunt Rose, thank you so much for the scarf, which I have worn every day since the snow "
    "came. We are all well here, although Tom broke his wrist skating and is enjoying the "
    "attention. The new house is colder than the old one, but the garden is twice the size. I "
    "have joined a choir that meets in the school hall on Wednesdays. We are learning a piece by "
    "Brahms that is far too hard for us. Please do come at Easter if your knee allows it. The "
    "children keep asking when you will finish the story about the elephant. With love, Helen.",
    "When you breathe in, air travels down the windpipe and into millions of tiny sacs in the "
    "lungs. Oxygen passes through their thin walls into the blood, where it binds to haemoglobin. "
    "The heart then pumps this blood to the muscles and the brain. High in the mountains the air "
    "is thinner, so each breath brings in less oxygen. After a few weeks the body responds by "
    "making more red cells. That is why many athletes train at altitude before a big race. "
    "Climbers who go up too quickly may suffer headaches, sickness and confusion.",
]


def sentences_in(text):
    return re.split(r"(?<=[.?!]) (?=[A-Z])", text)


def help_sentences(count):
    """Evenly spaced among those of Python's help that have no code in them."""
    from pydoc_data.topics import topics

    text = re.sub(r"\s+", " ", " ".join(topics[name] for name in sorted(topics)))
    plain = [x for x in sentences_in(text) if re.fullmatch(r"[A-Za-z ,;()-]{30,200}\.", x)]
    plain = list(dict.fromkeys(plain))
    return [plain[at * len(plain) // count] for at in range(count)]
