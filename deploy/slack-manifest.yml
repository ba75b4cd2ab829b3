# A Slack app for Nightdesk, in Socket Mode. See docs/how-to/channels/slack.md.
# For the Events API, set socket_mode_enabled to false, and fill in the three addresses.
display_information:
  name: Nightdesk
  description: The team's always-on agent
features:
  app_home:
    messages_tab_enabled: true
    messages_tab_read_only_enabled: false
  bot_user:
    display_name: nightdesk
    always_online: true
  slash_commands:
    - command: /nightdesk
      description: Ask for something, or see and stop what is running
      usage_hint: status | stop s7 | a request
      should_escape: true
      # url: https://nightdesk.example.com/hooks/slack
oauth_config:
  scopes:
    bot:
      - app_mentions:read
      - chat:write
      - commands
      - files:read
      - files:write
      - reactions:write
      # To write to a member who has not written to the app
      - im:write
      # To hear messages, read a thread's history and catch up
      - channels:history
      - groups:history
      - im:history
      - mpim:history
      # To know who is a member, and who can read a room
      - channels:read
      - groups:read
      - im:read
      - mpim:read
      - users:read
settings:
  socket_mode_enabled: true
  org_deploy_enabled: false
  token_rotation_enabled: false
  event_subscriptions:
    # request_url: https://nightdesk.example.com/hooks/slack
    bot_events:
      - app_mention
      - member_joined_channel
      - member_left_channel
      - message.channels
      - message.groups
      - message.im
      - message.mpim
  interactivity:
    is_enabled: true
    # request_url: https://nightdesk.example.com/hooks/slack
