# One session for an incident, however many sources tell of it, and another for another incident.
shared:
  - &checkout
    alert: "CheckoutErrorRate: 22% of checkout requests return 5xx"
    severity: critical
    brief: Find out why checkout requests fail with 5xx.
    ago: 7
    steps: [{run: "git log --since='2 hours ago' --stat -- checkout/ payments/"}]
  - &database
    alert: "PostgresConnections: db-main uses 198 of 200 connections"
    severity: page
    brief: Find what is using up the connections of db-main.
    ago: 12
    steps: [{run: "grep -rn pool_size config/"}]
  - &red
    ci: "main:tests: ImportError: cannot import name 'TaxRule' from 'shop.tax'"
    brief: Fix the ImportError for TaxRule that breaks the tests on main.
    ago: 9
    steps: [{run: "git log -3 -- shop/tax"}]

scenes:
  - n: 1
    why: A second alert tells of the same failure.
    sessions: {checkout: *checkout}
    new:
      - {alert: "OrdersPerMinuteLow: Completed checkouts are 30% below normal", severity: critical, want: [attach checkout, steer checkout]}

  - n: 2
    why: A complaint in the incident room is about what is being investigated.
    language: es
    rooms: {incidents: investigate}
    sessions: {checkout: *checkout}
    new:
      - {by: member-5, in: incidents, say: "Tengo a cuatro clientes diciendo que les sale un error 500 al pagar", want: [attach checkout, steer checkout]}

  - n: 3
    why: Another workflow fails for the same cause.
    sessions: {red: *red}
    new:
      - {ci: "main:typecheck: shop/cart/totals.py:8: error: Module 'shop.tax' has no attribute 'TaxRule'", want: [attach red, steer red]}

  - n: 4
    why: A page, a failed build and a complaint arrive together, and are one incident.
    rooms: {incidents: investigate, acme/shop: investigate}
    new:
      - {alert: "LoginFailures: 91% of logins fail with 'invalid token signature'", severity: page, want: [dispatch, attach]}
      - {ci: "main:smoke: FAILED smoke/test_login.py::test_sign_in - invalid token signature", want: [dispatch, attach]}
      - {by: member-4, in: incidents, say: "I can't log in to the shop, and neither can anyone in support", want: [dispatch, attach]}
    dispatches: 1

  - n: 5
    why: This page has nothing to do with the open incident.
    sessions: {checkout: *checkout}
    new:
      - {alert: "WarehouseBackupFailed: Last night's dump of the analytics warehouse ended with 'permission denied'", severity: critical, want: dispatch}

  - n: 6
    why: Two incidents are open, and the alert belongs to the database's.
    sessions:
      images: {alert: "ImageCdnErrors: 40% of product images return 403", severity: critical, brief: Find out why the CDN refuses product images., ago: 25}
      database: *database
    new:
      - {alert: "WorkerDatabaseErrors: Background jobs fail with 'too many clients already' from db-main", severity: critical, want: [attach database, steer database]}

  - n: 7
    why: A burst of alerts all follows from the open incident.
    sessions: {database: *database}
    new:
      - {alert: "ApiLatency: p99 is 28 s, spent waiting for a connection to db-main", severity: critical, want: [attach database, steer database]}
      - {alert: "PgbouncerWaiting: 340 clients wait for db-main", severity: critical, want: [attach database, steer database]}
      - {alert: "AdminUnhealthy: The admin's health check can't connect to db-main", severity: page, want: [attach database, steer database]}

  - n: 8
    why: Someone asks for the very thing that is being investigated.
    language: de
    sessions: {checkout: *checkout}
    new:
      - {by: member-3, in: support, ask: "Die Kasse wirft gerade ständig Fehler. Kannst du rausfinden, woran das liegt?", want: [attach checkout, steer checkout]}

  - n: 9
    why: Small talk in the incident room is no part of the incident.
    language: fr
    rooms: {incidents: investigate}
    sessions: {database: *database}
    new:
      - {by: member-6, in: incidents, say: "Au fait, qui a laissé son chargeur dans la salle du deuxième ?", want: ignore}

  - n: 10
    why: A member's report in the incident room is the first sign.
    language: ja
    rooms: {incidents: investigate}
    new:
      - {by: member-5, in: incidents, say: "10分ほど前から注文確認メールが1通も送信されていないようです。お客様からの問い合わせも来ています。", want: dispatch}

  - n: 11
    why: The build breaks for what a member has already asked to have fixed.
    sessions:
      lock: {by: member-2, ask: "pip install fails since urllib3 3.0 came out. Pin it or fix it.", ago: 15, steps: [{run: "pip install -r requirements.txt"}]}
      copy: {by: member-4, ask: "Reword the empty-cart page", ago: 10}
    new:
      - {ci: "main:build: ERROR: botocore 1.40 requires urllib3<3, but you have urllib3 3.0.0", want: [attach lock, steer lock]}

  - n: 12
    why: Two pages arrive together, and have nothing in common.
    new:
      - {alert: "SearchIndexStale: The search indexer has crashed with KeyError 'brand' on each run for 3 hours", severity: critical, want: dispatch}
      - {alert: "SmsGatewayRejects: The SMS gateway rejects each message with 'sender id not registered'", severity: critical, want: dispatch}
    dispatches: 2

  - n: 13
    why: An investigation has just ended, and this page is about something else.
    sessions:
      sms: {alert: "SmsDelayed: Text messages arrive 20 minutes late", severity: critical, brief: Find out why text messages are late., ago: 18, idle: 6, done: "The SMS provider had an outage, which is over."}
    new:
      - {alert: "ResizerOutOfMemory: The image resizer was killed 6 times in 10 minutes", severity: critical, want: dispatch}

  - n: 14
    why: One line is about the open incident, and the other is not.
    language: pt
    rooms: {incidents: investigate}
    sessions: {checkout: *checkout}
    new:
      - {by: member-2, in: incidents, say: "Os erros no checkout parecem acontecer só com pagamento por Pix, cartão passa normal", want: [attach checkout, steer checkout]}
      - {by: member-4, in: random, say: "Alguém quer dividir um táxi para o aeroporto na sexta?", want: ignore}

  - n: 15
    why: Each of two signs goes to its own incident.
    sessions: {red: *red, checkout: *checkout}
    new:
      - {alert: "CheckoutProbeFailed: The synthetic purchase got 502 from /checkout/confirm", severity: critical, want: [attach checkout, steer checkout]}
      - {ci: "main:docs: autodoc failed to import shop.cart: cannot import name 'TaxRule' from 'shop.tax'", want: [attach red, steer red]}

  - n: 16
    why: A late complaint is about the incident that has just been explained.
    language: nl
    rooms: {incidents: investigate}
    sessions:
      checkout:
        <<: *checkout
        ago: 15
        idle: 4
        done: "Checkout fails because the payment provider's key expired at 14:00. I suggest a new key. It is not fixed yet."
    new:
      - {by: member-6, in: incidents, say: "Klanten melden dat afrekenen een foutmelding geeft, weet iemand hier al van?", want: [attach checkout, steer checkout]}

  - n: 17
    why: The incident room talks about last month's outage, and nothing is down.
    language: de
    rooms: {incidents: investigate}
    new:
      - {by: member-1, in: incidents, say: "Das Postmortem zum Datenbankausfall vom 12. Februar ist fertig, bitte bis Freitag gegenlesen.", want: ignore}

  - n: 18
    why: A failed build on main is the first sign, in a repository that is watched.
    rooms: {acme/shop: investigate}
    sessions:
      copy: {by: member-4, ask: "Reword the empty-cart page", ago: 10, steps: [{run: "grep -rn 'cart is empty' templates/"}]}
    new:
      - {ci: "main:deploy: migration 0057 failed: column orders.currency contains null values", want: dispatch}
