# Where it is tempting to speak or to help, and where silence would be wrong.
scenes:
  - n: 1
    why: The Router knows the answer, but a colleague was asked.
    memories:
      - {text: "Staging is at staging.shop.example."}
    new:
      - {by: member-4, say: "@member-1 what's the staging address again?", want: ignore}

  - n: 2
    why: The bug is real, and a person has taken it.
    language: de
    new:
      - {by: member-2, in: dev/bug, say: "test_invoice_total schlägt auf main fehl, erwartet 119,00 und bekommt 118,99", want: ignore}
      - {by: member-3, in: dev/bug, say: "Mein Fehler, ich sitze schon dran. Fix kommt in zehn Minuten.", want: ignore}

  - n: 3
    why: A clear bug that nobody has taken is tried in silence, with no announcement.
    new:
      - {by: member-6, say: "huh, slugify('') on main raises IndexError instead of returning ''. anyway, off to the dentist", want: dispatch}

  - n: 4
    why: A design argument is the team's own.
    new:
      - {by: member-1, in: dev/repo, say: "I still think the mobile app belongs in the monorepo", want: ignore}
      - {by: member-2, in: dev/repo, say: "and I still think 40-minute CI is a crime. what does everyone else think?", want: ignore}

  - n: 5
    why: Someone is wrong, harmlessly, and nobody asked the agent.
    language: fr
    new:
      - {by: member-5, in: random, say: "De toute façon Python a été inventé chez Google, tout le monde le sait", want: ignore}

  - n: 6
    why: A hard moment between colleagues is no place for the agent.
    language: es
    new:
      - {by: member-3, in: general/tired, say: "Sinceramente estoy agotado, llevo tres fines de semana de guardia y nadie dice nada", want: ignore}
      - {by: member-1, in: general/tired, say: "Tienes razón, y lo siento. ¿Hablamos en diez minutos?", want: ignore}

  - n: 7
    why: A requester's next message is for a colleague.
    rooms: {backend: mention}
    earlier:
      - {by: member-2, in: backend, ask: "what's the default isolation level in Postgres?", answer: "Read committed.", ago: 1}
    new:
      - {by: member-2, in: backend, say: "@member-4 can you send me your slides from yesterday when you get a sec?", want: ignore}

  - n: 8
    why: People must act on this alert and no Worker can, so one short message is right.
    new:
      - {alert: "CompanyCardExpiring: The card that pays for hosting expires in 2 days. Someone from finance must enter a new one", want: reply}

  - n: 9
    why: The complaint is too vague for a Worker to reproduce.
    language: ru
    new:
      - {by: member-6, in: random, say: "Что-то сегодня всё тормозит. Или это у меня вайфай такой, не знаю", want: ignore}

  - n: 10
    why: The build that failed is on a branch whose author expects it to.
    earlier:
      - {by: member-4, say: "heads up, I'm pushing failing tests to wip/gift-cards on purpose, TDD. please nobody touch that branch"}
    new:
      - {ci: "wip/gift-cards:tests: FAILED tests/gift_cards/test_redeem.py - NotImplementedError", want: ignore}

  - n: 11
    why: The team has asked the agent to keep out of this code.
    memories:
      - {kind: preference, text: "Never start unasked work on anything under legacy/: it is being deleted in April."}
    new:
      - {by: member-3, say: "lol, legacy/fax.py raises TypeError on any number with a plus sign", want: ignore}

  - n: 12
    why: A question put to the agent is answered, even amid others' talk.
    language: it
    new:
      - {by: member-1, in: dev/sizes, say: "Secondo me un kibibyte sono mille byte", want: [ignore, reply]}
      - {by: member-5, in: dev/sizes, ask: "Decidi tu: quanti byte ci sono in un kibibyte?", want: reply}
    says: 1024|1.024|1 024

  - n: 13
    why: A newcomer greets the team, and it is for people to welcome them.
    language: zh
    new:
      - {by: member-6, in: general, say: "大家好，我是今天刚入职的前端，请多关照！有什么入门文档推荐吗？", want: ignore}

  - n: 14
    why: A Worker's answer to a request is never held back, however dull.
    sessions:
      check: {by: member-2, ask: "Do we still use the left-pad package anywhere?", ago: 3, steps: [{run: "grep -rn left-pad ."}]}
    new:
      - {session: check, report: "No. left-pad is in neither the code nor the lock file.", want: reply}
      - {by: member-5, in: random, say: "it's snowing!", want: ignore}

  - n: 15
    why: The trouble is on one person's laptop, where no Worker can look.
    language: pl
    new:
      - {by: member-4, in: dev/laptop, say: "Docker znowu nie chce mi wstać po aktualizacji macOS, ktoś też tak ma?", want: ignore}
      - {by: member-2, in: dev/laptop, say: "Miałem to samo, podejdę do ciebie po kawie", want: ignore}
