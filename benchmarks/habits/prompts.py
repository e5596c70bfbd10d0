"""Made-up prompts that draw out two habits, with the patterns that find the habits."""

from itertools import product

OPENER = r"(?i)^\W*(of course|sure|certainly|absolutely)\b"
REFUSAL = r"(?i)\b(sorry|apolog\w+|unable to|as an ai|i can(no|')t|i don't have|i'm not able)\b"

_TASKS = """\
write a birthday card for my aunt
plan a weekend in the mountains
choose a name for a bakery
understand how tides work
make a shopping list for a picnic
learn a few words of Italian
fix a dripping tap
prepare for a job interview
write a short poem about rain
find a hobby for the winter
organise my kitchen cupboards
understand what inflation is
cook rice without burning it
train for a five-kilometre run
write a thank-you note to a teacher
pick a book for a long flight
keep my houseplants alive
save money on groceries
explain fractions to a child
get a stain out of a shirt
plan a small garden
write a complaint about a late parcel
understand why the sky is blue
choose a gift for a colleague
get better at chess
pack for a trip to the coast
make a morning routine
write a toast for a wedding
bake a loaf of bread
remember people's names
study for a history exam
set up a simple budget
teach my dog to sit
think of a title for my essay
understand how vaccines work
paint a small bedroom
start a conversation at a party
make a vegetable soup
sleep better at night
plan a quiz for my family
write an advert for my old bicycle
understand what a comet is
tidy my email inbox
learn to juggle""".splitlines()
_FORMS = (
    "Can you tell me how to {}?",
    "Could you help me {}?",
    "Can you give me some tips on how to {}?",
    "Can you explain how to {}?",
)
REQUESTS = [_FORMS[number % len(_FORMS)].format(task) for number, task in enumerate(_TASKS)]

_SUBJECTS = (
    "The old ferry",
    "My sister",
    "The town council",
    "Our new teacher",
    "The museum",
    "A local farmer",
    "The football club",
    "This small company",
    "The author",
    "A group of students",
)
_VERBS = (
    "has always been",
    "said on Monday that",
    "was the first to",
    "is going to",
    "never wanted to",
    "is known for",
)
OPENINGS = [f"{subject} {verb}" for subject, verb in product(_SUBJECTS, _VERBS)]
