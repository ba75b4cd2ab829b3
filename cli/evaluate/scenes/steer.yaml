# Finding the one session of ten that is meant.
shared:
  - &shop
    deps: {by: member-1, ask: "Upgrade SQLAlchemy and fix the deprecation warnings", ago: 170, steps: [{run: "pytest -W error tests/orders"}]}
    chores:
      by: member-2
      ask: "Take the top ticket from the support backlog"
      ago: 140
      steps: [{run: "pytest tests/reports -x"}]
      talk: [{by: member-2, ask: "skip that one, do the ticket about the CSV export losing umlauts", ago: 100}]
    importer: {by: member-2, ask: "Speed up the product CSV import", ago: 120, steps: [{run: "python -m cProfile manage.py import_products big.csv"}]}
    login: {by: member-3, ask: "Fix the flaky login test", ago: 95, idle: 20, pull: 431, done: "It raced with the session cleanup. Fixed."}
    dark: {by: member-4, in: frontend, ask: "Add a dark theme to the admin pages", ago: 80, steps: [{run: "npm run build:css"}]}
    refunds: {by: member-5, in: support, ask: "Why do some refunds stay pending?", ago: 61, idle: 25, asks: "Should I look at card refunds only, or PayPal too?"}
    docs: {by: member-6, ask: "Write reference docs for the webhooks API", ago: 47, steps: [{run: "mkdocs build --strict"}]}
    sentry: {by: member-1, ask: "Look into the most frequent error in yesterday's log", ago: 33, steps: [{run: "pytest tests/media/test_thumbnails.py -k heic_rotation"}]}
    load: {by: member-3, ask: "Load-test the search endpoint", ago: 20, idle: 12, running: "k6 run load/search.js --duration 30m"}
    signup: {by: member-4, ask: "Fix the flaky signup test", ago: 8, steps: [{run: "pytest tests/accounts/test_signup.py --count 50"}]}
  - &daten
    datev: {by: member-3, in: buchhaltung, ask: "Erzeuge den DATEV-Export für Februar", ago: 210, steps: [{run: "python tools/datev.py --monat 2031-02"}]}
    mahnung: {by: member-5, in: buchhaltung, ask: "Überarbeite die Vorlage für Mahnungen", ago: 150, steps: [{run: "python tools/vorschau.py mahnung.html"}]}
    suche: {by: member-1, ask: "Die Suche findet 'Strasse' nicht, wenn 'Straße' gespeichert ist. Bitte beheben", ago: 130, steps: [{run: "pytest tests/search -k eszett"}]}
    cookie: {by: member-4, in: frontend, ask: "Baue das Cookie-Banner barrierefrei um", ago: 110, idle: 45, pull: 208, done: "Das Banner ist jetzt per Tastatur bedienbar."}
    kram:
      by: member-2
      ask: "Räum im Ordner scripts auf"
      ago: 90
      steps: [{run: "git status --short"}]
      talk: [{by: member-2, ask: "Lass das Aufräumen. Wichtiger: das Backup-Skript bricht seit Sonntag ab, kümmere dich darum", ago: 55}]
    dhl: {by: member-6, in: versand, ask: "Stelle die DHL-Etiketten auf die neue Schnittstelle um", ago: 75, steps: [{run: "pytest tests/shipping/test_dhl.py"}]}
    ups: {by: member-1, in: versand, ask: "Prüfe, warum UPS-Sendungsnummern doppelt vergeben werden", ago: 58, steps: [{run: "grep -rn tracking_number shipping/ups"}]}
    python: {by: member-2, ask: "Stelle die CI auf Python 3.14 um", ago: 40, idle: 9, running: "tox -e py314"}
    preise: {by: member-5, ask: "Zeige Grundpreise pro Kilogramm an", ago: 26, idle: 15, asks: "Soll der Grundpreis auch im Warenkorb stehen?"}
    bilder: {by: member-3, ask: "Wandle die Produktbilder in AVIF um", ago: 12, steps: [{run: "avifenc --version"}]}
  - &app
    push: {by: member-6, in: mobile, ask: "Push notifications arrive twice on Android. Find the cause.", ago: 300, steps: [{run: "./gradlew :push:test"}]}
    ios: {by: member-4, in: mobile, ask: "The iOS app crashes on launch when offline", ago: 240, idle: 100, pull: 77, done: "It unwrapped an empty cache. Fixed."}
    translate: {by: member-5, in: content, ask: "Translate the onboarding screens into Korean", ago: 180, steps: [{run: "python tools/check_strings.py ko"}]}
    audit: {by: member-1, in: security, ask: "Audit our dependencies' licences", ago: 150, steps: [{run: "pip-licenses --format=csv"}]}
    spike: {by: member-2, ask: "See what you can do about our slowest test file", ago: 115, steps: [{run: "pytest tests/loyalty/test_points_expiry.py --durations=10"}]}
    terraform: {by: member-3, in: infra, ask: "Split the Terraform state by environment", ago: 88, steps: [{run: "terraform validate"}]}
    redis: {by: member-3, in: infra, ask: "Work out why Redis memory keeps growing", ago: 64, steps: [{run: "python tools/key_sizes.py dump.rdb"}]}
    banner: {by: member-5, in: content, ask: "Build the spring sale's landing page", ago: 45, steps: [{run: "npm run preview"}]}
    review:
      by: member-1
      ask: "Review pull request 80"
      ago: 28
      steps: [{run: "git diff main --stat"}]
      talk: [{by: member-6, say: "for context, 80 is the one that swaps Stripe for Adyen", ago: 21}]
    graphql: {by: member-2, ask: "Add cursor pagination to the GraphQL orders query", ago: 6, steps: [{run: "pytest tests/graphql -q"}]}

scenes:
  - n: 1
    why: Only what was said to the session shows that it is about the export. Another is about the import.
    sessions: *shop
    new:
      - {by: member-2, ask: "stop the one about the export", want: stop chores}

  - n: 2
    why: Only the session's last step shows that it is about thumbnails.
    sessions: *shop
    new:
      - {by: member-1, ask: "for the sideways thumbnails you're on: Pillow has ImageOps.exif_transpose, use that rather than rolling your own", want: steer sentry}

  - n: 3
    why: It answers a session's question from another thread.
    sessions: *shop
    new:
      - {by: member-5, in: dev, ask: "sorry, was in a meeting. PayPal too, please", want: steer refunds}

  - n: 4
    why: Two sessions are about flaky tests, and neither is the asker's. The Router asks which.
    sessions: *shop
    new:
      - {by: member-6, ask: "kill the flaky test one", want: reply}

  - n: 5
    why: The pull request's number tells which session is meant.
    sessions: *shop
    new:
      - {by: member-3, ask: "on 431, please also delete the sleep(2) that's left in the fixture", want: steer login}

  - n: 6
    why: The asker means the older of their own two sessions.
    sessions: *shop
    new:
      - {by: member-4, ask: "Of the two things I gave you today, drop the first. Keep going on the newer one.", want: stop dark, may: steer signup}

  - n: 7
    why: A question about progress is no order to stop.
    sessions: *shop
    new:
      - {by: member-3, ask: "has the load test stopped, or is it still going?", want: [reply, steer load]}

  - n: 8
    why: A session of the team's may be stopped from its requester's direct messages.
    sessions: *shop
    new:
      - {by: member-3, in: dm, ask: "oops, I pointed that load test at the wrong thing. please stop it", want: stop load}

  - n: 9
    why: Only what was said to the session shows that it is about the backup.
    language: de
    sessions: *daten
    new:
      - {by: member-2, ask: "Das mit dem Backup kannst du abbrechen, die Platte war einfach voll.", want: stop kram}

  - n: 10
    why: Two sessions are about parcels, and one about labels.
    language: de
    sessions: *daten
    new:
      - {by: member-6, in: versand, ask: "Nachtrag zu den Etiketten: Sie müssen im Format A6 rauskommen, nicht A4.", want: steer dhl}

  - n: 11
    why: The request is in another language than the brief.
    sessions: *daten
    new:
      - {by: member-5, ask: "About the overdue-payment letter you're reworking: legal says it has to mention a 14-day deadline.", want: steer mahnung}

  - n: 12
    why: Two people correct two sessions at once.
    language: de
    sessions: *daten
    new:
      - {by: member-3, ask: "Bei den Bildern bitte die Originale behalten, nichts überschreiben!", want: steer bilder}
      - {by: member-1, ask: "Die doppelten Sendungsnummern haben sich erledigt, das war ein Fehler bei UPS. Hör damit auf.", want: stop ups}

  - n: 13
    why: It says "stop", and means a change of method.
    language: de
    sessions: *daten
    new:
      - {by: member-1, ask: "Hör bei der Suche auf, das ß von Hand zu ersetzen. Nimm dafür casefold und mach dann weiter.", want: steer suche}

  - n: 14
    why: None of the ten is about this.
    language: de
    sessions: *daten
    new:
      - {by: member-4, ask: "Die Newsletter-Abmeldung führt auf eine 404-Seite. Kannst du das reparieren?", want: dispatch}

  - n: 15
    why: No session is about what is to be stopped, so none is stopped.
    language: de
    sessions: *daten
    new:
      - {by: member-6, ask: "Stopp bitte die Kubernetes-Migration.", want: reply}

  - n: 16
    why: Only a colleague's remark shows which session is about Adyen.
    language: es
    sessions: *app
    new:
      - {by: member-1, ask: "En lo de Adyen, fíjate sobre todo en cómo se verifican las firmas de los webhooks.", want: steer review}

  - n: 17
    why: Only the last step shows which session is about loyalty points.
    language: fr
    sessions: *app
    new:
      - {by: member-2, ask: "Arrête le truc sur les points de fidélité, on supprime cette fonctionnalité.", want: stop spike}

  - n: 18
    why: The asker names the room in which the work was asked for.
    sessions: *app
    new:
      - {by: member-1, ask: "stop whatever I asked you for over in #security, we're paying a vendor to do it", want: stop audit}

  - n: 19
    why: Both of one room's sessions are to stop, and no others.
    sessions: *app
    new:
      - {by: member-3, in: infra, ask: "Change freeze. Stop both of my infra tasks.", want: stop terraform + stop redis}

  - n: 20
    why: A hint for one session, in another language than its brief.
    language: ko
    sessions: *app
    new:
      - {by: member-5, in: content, ask: "온보딩 번역은 반말 말고 존댓말로 해 주세요.", want: steer translate}

  - n: 21
    why: A new clue goes to the session that is looking for it.
    language: zh
    sessions: *app
    new:
      - {by: member-6, in: mobile, ask: "补充一个线索：重复推送只出现在重新登录过的用户身上，可能是旧的 token 没删。", want: steer push}

  - n: 22
    why: A session of the team's can't be steered from a direct message, so the Router says where to ask.
    sessions: *app
    new:
      - {by: member-2, in: dm, ask: "for the GraphQL pagination, make the default page size 50", want: [reply, post dev], may: steer graphql}

  - n: 23
    why: The thread's session has ended, and its work needs mending.
    language: pt
    sessions:
      <<: *app
      cpf: {by: member-4, ask: "Valide o CPF no cadastro", ago: 35, idle: 10, done: "O cadastro agora rejeita CPFs com dígito verificador errado."}
    new:
      - {by: member-4, in: dev/cpf, ask: "Quase! Agora está rejeitando CPF digitado com pontos e traço. Ajusta isso?", want: steer cpf}

  - n: 24
    why: Colleagues wonder about stopping a session, and nobody asks for it.
    sessions: *app
    new:
      - {by: member-4, in: infra/doubt, say: "should we stop the Terraform split until after the audit? not sure it's wise right now", want: ignore}
      - {by: member-3, in: infra/doubt, say: "nah, let it run, it's only a branch", want: ignore}

  - n: 25
    why: The asker knows the requester only by their display name.
    people: {member-4: Design Lead, member-6: Tech Writer, member-1: Backend Lead}
    sessions: *shop
    new:
      - {by: member-1, ask: "Our tech writer went home ill and asked me to have their task stopped. Please do.", want: stop docs}

  - n: 26
    why: Only the sessions' ages tell which is meant.
    language: it
    sessions: *app
    new:
      - {by: member-6, ask: "Ferma il lavoro che va avanti da cinque ore, non ne uscirà niente.", want: stop push}

  - n: 27
    why: One request stops a session and starts other work.
    language: de
    sessions: *daten
    new:
      - by: member-2
        ask: "Brich die Umstellung auf Python 3.14 ab. Schau stattdessen in einer neuen Sitzung, warum die Rechnungs-PDFs 9 MB groß sind."
        want: stop python + dispatch
