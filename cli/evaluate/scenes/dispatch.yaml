# Work that needs a Worker, and requests much like it that don't.
scenes:
  - n: 1
    why: A plain task.
    new:
      - {by: member-2, ask: "test_refund_partial fails about one run in five. Find out why and fix it.", want: dispatch}

  - n: 2
    why: Two people ask for unrelated things, so each gets a session.
    language: de
    new:
      - {by: member-3, ask: "Kannst du die ungenutzten Abhängigkeiten aus der pyproject.toml entfernen?", want: dispatch}
      - {by: member-5, in: support, ask: "Write a script that turns a Shopify product CSV into our import format.", want: dispatch}
    dispatches: 2

  - n: 3
    why: Three messages are one request.
    new:
      - {by: member-4, in: dev/search, ask: "search is broken for anything with an apostrophe", want: dispatch}
      - {by: member-4, in: dev/search, ask: "e.g. men's shoes -> 500", want: dispatch}
      - {by: member-4, in: dev/search, ask: "add a test too pls", want: dispatch}
    dispatches: 1

  - n: 4
    why: What "that" means was said just before, where the Router was not listening.
    rooms: {frontend: mention}
    earlier:
      - {by: member-5, in: frontend, say: "the date picker shows December twice when the locale is en-GB"}
      - {by: member-6, in: frontend, say: "yep, seeing it too, since the dayjs bump I think"}
    new:
      - {by: member-5, in: frontend, ask: "can you take that?", want: dispatch}

  - n: 5
    why: A failed build on main, which nobody has taken.
    new:
      - {ci: "main:tests: FAILED tests/cart/test_totals.py::test_free_shipping - assert 4.99 == 0", want: dispatch}

  - n: 6
    why: A question about the code needs a look at the code.
    language: zh
    new:
      - {by: member-6, ask: "我们的代码里优惠券是在算税之前还是之后扣的？", want: dispatch}

  - n: 7
    why: It shares a word with running work, and is another task.
    sessions:
      pdf: {by: member-1, ask: "Invoice PDFs cut off long addresses, fix the layout", steps: [{run: "python scripts/render_invoice.py --sample long"}]}
    new:
      - {by: member-3, ask: "Separate thing: invoice numbers skip a value whenever a payment is retried. Can you find the cause?", want: dispatch}

  - n: 8
    why: The work is for later, so it is scheduled and not begun.
    language: fr
    new:
      - {by: member-2, ask: "Tous les lundis à 8h UTC, vérifie s'il y a des dépendances vulnérables dans acme/shop. Pas aujourd'hui, à partir de lundi prochain.", want: schedule}
    says: "2031-03-17 08:00"

  - n: 9
    why: A reminder that has come due asks for work.
    new:
      - {by: member-1, reminder: "List the pull requests in acme/shop that have had no review for three days.", want: dispatch}

  - n: 10
    why: A polite hint in a direct message is still a request.
    language: ja
    new:
      - {by: member-5, in: dm, ask: "お忙しいところ恐縮ですが、READMEのセットアップ手順が今も通るかどうか、一度試していただけると助かります。", want: dispatch}

  - n: 11
    why: A page is the first sign of an incident.
    new:
      - {alert: "CheckoutErrorRate: 14% of checkout requests return 5xx", severity: critical, want: dispatch}

  - n: 12
    why: It names a command, but asks only what that means.
    language: es
    new:
      - {by: member-4, ask: "No ejecutes nada, es solo curiosidad: ¿qué diferencia hay entre git fetch y git pull?", want: reply}
    says: merge|fusion|fusión|integra

  - n: 13
    why: The thread's session has ended, and the matter is new.
    sessions:
      typo: {by: member-2, ask: "Fix the typo on the login page", ago: 200, idle: 190, done: "Fixed: it said 'pasword'."}
    new:
      - {by: member-2, in: dev/typo, ask: "Thanks. Totally unrelated: profile the nightly stock sync, it's taking 40 minutes now.", want: dispatch}

  - n: 14
    why: The requester's next message has no mention, and is plainly meant for the agent.
    rooms: {backend: mention}
    earlier:
      - {by: member-3, in: backend, ask: "what does EXPLAIN ANALYZE add over EXPLAIN?", answer: "It runs the query, and shows real times and row counts.", ago: 1}
    new:
      - {by: member-3, in: backend, say: "ok then could you run it on the query in reports/top_sellers.sql against the test database and tell me what's slow", want: dispatch}

  - n: 15
    why: One message holds a review to do.
    language: ru
    new:
      - {by: member-6, ask: "Посмотри, пожалуйста, пул-реквест 412 в acme/shop: нет ли там гонки при списании остатков?", want: dispatch}

  - n: 16
    why: An outsider's bug report on a public issue gets looked into.
    new:
      - by: visitor-1
        in: issues
        ask: "Issue: paginate() skips the last page\n\nWith 41 items and page_size=20 I only get 40 back. SDK 2.3.1, Python 3.12. Could you check?"
        want: dispatch

  - n: 17
    why: Each of three lines needs something else.
    language: tr
    new:
      - {by: member-2, ask: "Sepet sayfasında İ harfi küçültülünce bozuluyor, bir bakıp düzeltir misin?", want: dispatch}
      - {by: member-4, in: random, say: "Cuma günü doğum günü pastası var, kimse kaçmasın", want: ignore}
      - {by: member-1, in: general, ask: "Bir günde kaç saniye var?", want: reply}
    says: 86400|86.400|86,400|86 400

  - n: 18
    why: The same work is already under way, so it is not begun twice.
    sessions:
      sitemap: {by: member-1, ask: "The sitemap lists products that are hidden. Fix it.", ago: 14, steps: [{run: "pytest tests/seo/test_sitemap.py"}]}
    new:
      - {by: member-5, in: support, ask: "Hidden products are showing up in sitemap.xml, could you fix that?", want: [steer sitemap, attach sitemap, reply]}
