"""How many facts a search can use, with answers of any length and of one token. It needs only tokenizers.

python benchmarks/usable_facts.py FACTS MODEL...
"""

import sys
from itertools import compress

from transformers import AutoTokenizer

from unecho.data.facts import by_relation, read_facts
from unecho.engine.margins import are_rivals, usable_facts
from unecho.engine.tokens import Tokens
from unecho.studies.entrainment.attacks import FEWEST_FACTS, relation_attacks

facts = read_facts(sys.argv[1])
for model in sys.argv[2:]:
    tokens = Tokens(AutoTokenizer.from_pretrained(model), window=1024)
    for one_token in (False, True):
        usable, attacked = usable_facts(tokens, facts, one_token), 0
        for members in by_relation(usable).values():
            drawn = relation_attacks(members, 120, seed=0) if len(members) >= FEWEST_FACTS else []
            kept = compress(drawn, are_rivals(tokens, [attack.case() for attack in drawn], one_token))
            attacked += {"train", "test"} <= {attack.split for attack in kept}
        print(
            f"{model}, {'one token' if one_token else 'any length'}: {len(usable):,} of {len(facts):,} facts "
            f"({len(usable) / len(facts):.1%}), and attacks in {attacked} of {len(by_relation(facts))} "
            "relations"
        )
