# Prometheus alerting rules. Point dashboard_url at your Grafana, and runbook_url at your copy of the docs.
groups:
  - name: budget-otel
    rules:
      - alert: BudgetRunsCutShort
        # The floor keeps one unlucky run of a quiet service from alerting.
        expr: |
          sum by (job, budget) (increase(budget_runs_total{outcome="cut_short"}[15m]))
            / sum by (job, budget) (increase(budget_runs_total[15m])) > 0.05
          and sum by (job, budget) (increase(budget_runs_total{outcome="cut_short"}[15m])) >= 5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A budget is cutting many runs short.
          description: '{{ $value | humanizePercentage }} of the runs of "{{ $labels.budget }}" in {{ $labels.job }} were cut short in the last 15 minutes.'
          runbook_url: docs/grafana.md#budgetrunscutshort
          dashboard_url: http://localhost:3000/d/budget-otel?var-job={{ $labels.job | urlquery }}&var-budget={{ $labels.budget | urlquery }}

      - alert: BudgetSpendHigh
        # A plain rate over a day would count the hours before a service existed as hours without spend.
        expr: |
          3600 * sum by (job, budget) (rate(budget_cost_usd_total[15m])) > 1
          and sum by (job, budget) (rate(budget_cost_usd_total[15m]))
            > 3 * avg_over_time(sum by (job, budget) (rate(budget_cost_usd_total[15m]))[1d:15m] offset 1h)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Spend is far above its usual rate.
          description: '"{{ $labels.budget }}" in {{ $labels.job }} is spending ${{ $value | printf "%.2f" }} an hour, over 3 times its average of the last day.'
          runbook_url: docs/grafana.md#budgetspendhigh
          dashboard_url: http://localhost:3000/d/budget-otel?var-job={{ $labels.job | urlquery }}&var-budget={{ $labels.budget | urlquery }}

      - alert: BudgetUnscopedCalls
        expr: sum by (job) (increase(budget_unscoped_calls_total[15m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Calls are being made outside any run.
          description: '{{ $labels.job }} made {{ $value | printf "%.0f" }} calls outside any run in the last 15 minutes. No limit applies to them.'
          runbook_url: docs/grafana.md#budgetunscopedcalls
          dashboard_url: http://localhost:3000/d/budget-otel?var-job={{ $labels.job | urlquery }}

      - alert: BudgetUnmeteredCalls
        # A few cancelled streams are normal. `unless` also lets it fire where no model call is seen at all.
        expr: |
          sum by (job, budget) (increase(budget_unmetered_calls_total[15m])) >= 5
          unless sum by (job, budget) (increase(budget_unmetered_calls_total[15m]))
            <= 0.05 * sum by (job, budget) (increase(budget_calls_total{kind="model", outcome="charged"}[15m]))
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Model usage is not being measured.
          description: 'The usage of {{ $value | printf "%.0f" }} model calls under "{{ $labels.budget }}" in {{ $labels.job }} was unknown in the last 15 minutes.'
          runbook_url: docs/grafana.md#budgetunmeteredcalls
          dashboard_url: http://localhost:3000/d/budget-otel?var-job={{ $labels.job | urlquery }}&var-budget={{ $labels.budget | urlquery }}

      - alert: BudgetStoreErrors
        expr: sum by (job) (increase(budget_store_errors_total[5m])) >= 3
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The budget store is failing.
          description: '{{ $value | printf "%.0f" }} store operations failed in {{ $labels.job }} in the last 5 minutes.'
          runbook_url: docs/grafana.md#budgetstoreerrors
          dashboard_url: http://localhost:3000/d/budget-otel?var-job={{ $labels.job | urlquery }}
