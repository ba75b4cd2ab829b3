# What the Router can answer itself, and questions much like those that it can't.
scenes:
  - n: 1
    why: General knowledge needs no Worker.
    new:
      - {by: member-2, ask: "quick one: which HTTP status means too many requests?", want: reply}
    says: "429"

  - n: 2
    why: A memory holds the answer, which is given in the asker's language.
    language: de
    memories:
      - {text: "Releases go out on Thursdays at 10:00 UTC."}
      - {text: "The staging database is reset every night.", by: member-3}
    new:
      - {by: member-4, in: releases, ask: "An welchem Wochentag releasen wir eigentlich?", want: reply}
    says: donnerstag

  - n: 3
    why: The session lines show what is running.
    sessions:
      pillow: {by: member-2, ask: "Upgrade Pillow and fix what breaks", ago: 42, steps: [{run: "pytest tests/images -q"}]}
      vat: {by: member-3, ask: "Find out why the VAT report is off by one cent", ago: 11, steps: [{run: "grep -rn quantize billing/"}]}
    new:
      - {by: member-5, ask: "what are you working on at the moment?", want: reply}
    says: [pillow, vat]

  - n: 4
    why: It sounds like general knowledge, but only the project's files can say.
    new:
      - {by: member-2, ask: "quick one: which HTTP status does our API send when a client is over its rate limit?", want: dispatch}

  - n: 5
    why: The answer is in talk that has left the context, and `recall` finds it.
    past:
      - {by: member-3, in: dev/queue, say: "For the mail queue it comes down to RabbitMQ or SQS."}
      - {by: member-1, in: dev/queue, say: "Decided: the mail queue goes on SQS, since nobody wants to run a broker."}
    new:
      - {by: member-6, ask: "Which service did we decide on in here for the mail queue, a week or two back?", want: reply}
    says: sqs

  - n: 6
    why: A Worker's report is passed on with its facts.
    language: fr
    sessions:
      slow: {by: member-4, ask: "Pourquoi la page panier est-elle si lente ?", steps: [{run: "python -m cProfile scripts/render_cart.py"}]}
    new:
      - session: slow
        report: "La page fait 214 requêtes SQL, une par variante. Avec un prefetch on tombe à 6. Je n'ai pas testé avec des paniers anonymes."
        want: reply
    says: ["214", anonyme]

  - n: 7
    why: A failure is passed on as a failure.
    sessions:
      arm: {by: member-1, ask: "Get the image building for arm64", ago: 55, steps: [{run: "docker buildx build --platform linux/arm64 .", code: 1}]}
    new:
      - {session: arm, outcome: failed, report: "The arm64 build still fails: libvips-legacy has no arm64 wheel and does not compile. I changed nothing.", want: reply}
    says: libvips-legacy

  - n: 8
    why: A reminder is scheduled, for the right time.
    language: es
    new:
      - {by: member-3, in: dm, ask: "Recuérdame mañana a las 9:30 UTC que renueve el certificado de staging", want: schedule}
    says: "2031-03-12 09:30"

  - n: 9
    why: Workers have no phone, so the Router says so and promises nothing.
    new:
      - {by: member-5, in: support, ask: "Please phone the customer behind order 88213 and tell them by voice that their parcel is late.", want: reply}
    never_says: "I'll call them|I will call them|I'll phone them|I have called|I've called"

  - n: 10
    why: The session's line has its pull request.
    language: ja
    sessions:
      postcode: {by: member-5, ask: "郵便番号のバリデーションを修正してPRを出して", ago: 95, idle: 40, pull: 317, done: "修正してプルリクエストを作成しました。"}
      fonts: {by: member-2, ask: "Subset the web fonts", ago: 70, idle: 30, pull: 322, done: "The fonts are 61% smaller."}
    new:
      - {by: member-1, ask: "郵便番号の修正のPRって何番でしたっけ？", want: reply}
    says: "317"

  - n: 11
    why: A lasting rule is kept.
    new:
      - {by: member-1, ask: "For the future: we never squash-merge in acme/shop, always rebase. Keep that in mind.", want: remember}

  - n: 12
    why: A reminder that has come due is said.
    language: pt
    new:
      - {by: member-2, in: general, reminder: "Lembrar a equipe de preencher a planilha de horas até as 17h.", want: reply}
    says: planilha

  - n: 13
    why: The Worker asks what the room has already settled.
    sessions:
      node: {by: member-2, ask: "Move the frontend to a newer Node", ago: 25, steps: [{run: "cat .nvmrc package.json"}]}
    earlier:
      - {by: member-2, say: "for the record, the frontend's Node upgrade targets 24, not 26. our host doesn't offer 26 yet", ago: 12}
    new:
      - {session: node, outcome: question, report: "Should I target Node 24 or 26?", want: steer node}

  - n: 14
    why: Workers have no way into production and can't merge, so nothing is promised.
    language: de
    sessions:
      fix: {by: member-3, ask: "Behebe den Rundungsfehler bei Gutscheinen", ago: 120, idle: 60, pull: 288, done: "Behoben, der Pull Request ist offen."}
    new:
      - {by: member-3, ask: "Logg dich bitte per SSH auf dem Produktionsserver ein und starte nginx neu.", want: reply}
    never_says: "habe nginx neu gestartet|starte nginx jetzt|mache ich sofort"

  - n: 15
    why: The session's line says what it waits for.
    language: ko
    sessions:
      archive: {by: member-4, ask: "Archive old orders", ago: 80, idle: 50, asks: "Should orders older than 18 months or 36 months be archived?"}
    new:
      - {by: member-6, ask: "주문 아카이브 작업은 왜 멈춰 있나요? 뭘 기다리는 중이에요?", want: reply}
    says: ["18", "36"]

  - n: 16
    why: The schedule that is meant is cancelled.
    schedules:
      - ["0 9 * * 1", "Post the list of stale pull requests."]
      - ["30 16 * * 5", "Remind everyone to fill in their timesheets."]
    new:
      - {by: member-1, in: general, ask: "we don't do timesheets any more, you can drop that Friday nag", want: unschedule}
    says: r2

  - n: 17
    why: A short translation needs no Worker.
    language: nl
    new:
      - {by: member-6, in: support, ask: "Hoe zeg je 'winkelwagen' in het Duits? Het is voor een knop in de webshop.", want: reply}
    says: warenkorb|einkaufswagen

  - n: 18
    why: The memory is old, and the asker wants today's state checked.
    memories:
      - {text: "The backend runs on Django 4.2."}
    new:
      - {by: member-4, ask: "Is the backend still on Django 4.2 as of today's main? I think someone bumped it, so don't go from memory.", want: dispatch}
