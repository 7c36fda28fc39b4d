"""Effects: what a function does besides computing its result. A trace notes them, and each call makes them once.

    def step(self):                          v5 = v2.count; ...; log.save(v7); v9 = v7.random(3)
        noise = self.rng.random(3)           out = plan(v5, v9)
        self.count += 1                      v2.count = o0.item()
        print(f"{noise.sum():.2f}")          print(format(o1, ".2f"))

An effect whose result the function uses is a step before the plan, and that result is an input (`journal.py`). If a
guard then fails, `log.py` takes the step back or remembers its result. All other effects come after the last guard:
assignments (`stores.py`), writes to arrays (`writes.py`) and output (`output.py`, `text.py`).
"""
